-- The renew and restore operations.

local function extend_lease(lock, holder)
  holder.expiry = max(holder.expiry, get_renewed_expiry(holder.since))
  holder.lease = holder.expiry - now
  put_holder(lock, holder)
end

local function renew(lock, operation)
  local holder = get_live_entry(lock, operation.id)
  if not holder or holder.state ~= HELD then return ABSENT end
  if operation.token then
    holder.token = operation.token
    record_token(operation.token)
    remove_intent(lock, operation.id)
  end
  extend_lease(lock, holder)
  if once and once.owns_record(lock, operation) then once.start_record(lock, operation, holder) end
end

local function was_renewed_later(first, second)
  local difference = (first.expiry - first.lease) - (second.expiry - second.lease)
  if difference == 0 then difference = first.token - second.token end
  return difference > 0 or (difference == 0 and first.id > second.id)
end

-- Evicts holders with smaller tokens, least recently renewed first, until `restored` is compatible.
-- Returns false, and evicts nobody, if that cannot succeed. A quorum member never displaces.
local function displace_holders(lock, restored)
  if accepts_holder(lock, restored.permits) then return true end
  if options.notification == INTENT then return false end
  -- An expired reader that awaits its sweep would keep `min_permits` at zero, which admits readers.
  lock.sweep_at = now
  remove_expired_holders(lock)
  local older, survivor_count, min_permits = {}, 0, math.huge
  for _, holder in ipairs(list_holders(lock)) do
    if holder.token + 0 < restored.token + 0 then
      older[#older + 1] = holder
    else
      survivor_count, min_permits = survivor_count + 1, min(min_permits, holder.permits)
    end
  end
  if not is_compatible(restored.permits, survivor_count, min_permits) then return false end
  table.sort(older, was_renewed_later)
  for _, holder in ipairs(older) do
    survivor_count, min_permits = survivor_count + 1, min(min_permits, holder.permits)
    if not is_compatible(restored.permits, survivor_count, min_permits) then evict_holder(lock, holder) end
  end
  return true
end

local function restore(lock, operation)
  record_token(operation.token)
  local holder = get_live_entry(lock, operation.id)
  if lock.is_foreign or (holder and holder.state == KEPT) then return ABSENT end
  if not holder or holder.state ~= HELD then
    if holder then remove_entry(lock, holder) end
    remove_expired_holders(lock)
    local since = now - operation.age
    local expiry = max(get_initial_expiry(since), get_renewed_expiry(since))
    holder = create_entry(operation.id, operation.request, HELD, operation.token, since, expiry)
    if expiry <= now or not displace_holders(lock, holder) then return ABSENT end
  end
  extend_lease(lock, holder)
  if once then once.restore_record(lock, operation, holder) end
end

lock_operation = verb == RENEW and renew or restore
