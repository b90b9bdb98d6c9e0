-- The wait queue: expiry and eviction of holders, admission, and notification.

-- Whether `waiter` relies on pushes and gets no reply from this call.
local function expects_push(lock, waiter)
  return waiter.state ~= WAITS_BY_POLLING and waiter.state ~= INTENT and not lock.requesters[waiter.id]
end

local subscriber_counts = {}

-- A client counts as connected if the server refuses PUBSUB.
local function is_disconnected(lock, waiter)
  if not expects_push(lock, waiter) then return false end
  local client = get_client_name(waiter.id)
  subscriber_counts[client] = subscriber_counts[client] or try_call('PUBSUB', 'NUMSUB', options.prefix .. client)[2]
  return subscriber_counts[client] == 0
end

local function wake_waiter(lock, waiter)
  if waiter.expiry > now and expects_push(lock, waiter) then add_push(lock, waiter.id, PUSH_RESERVED) end
end

-- Removes the waiters that match `predicate`, and tells them to repeat their acquires.
local function dismiss_waiters(lock, predicate)
  local waiter = get_first_waiter(lock)
  while waiter do
    if predicate(waiter) then
      remove_entry(lock, waiter)
      wake_waiter(lock, waiter)
    end
    waiter = find_waiter(lock, max(waiter.index + 1, lock.head))
  end
end

-- Sweeps the holders if that is due, and recomputes their summary. A client that let a reservation
-- expire is unresponsive, so its older waiters go too.
local function remove_expired_holders(lock)
  if lock.holder_count == 0 or now < lock.sweep_at then return end
  local unclaimed_since = {}
  for index = lock.holder_count, 1, -1 do
    local holder = get_holder(lock, index)
    if not holder or holder.expiry <= now then
      if holder then set_field(lock, holder.id, false) end
      if holder and holder.state == RESERVED then
        local client = get_client_name(holder.id)
        unclaimed_since[client] = max(unclaimed_since[client] or 0, holder.since)
      end
      remove_holder_index(lock, index)
      lock.wakes_head = true
    end
  end
  reset_summary(lock)
  for index = 1, lock.holder_count do add_to_summary(lock, get_holder(lock, index)) end
  lock.is_changed = true
  if next(unclaimed_since) then
    dismiss_waiters(lock, function(waiter)
      return waiter.since <= (unclaimed_since[get_client_name(waiter.id)] or 0)
    end)
  end
end

-- The client counts a pushed lease from its recorded acquire, so that must be recent.
local function accepts_pushed_grant(waiter)
  return waiter.state == WAITS_FOR_GRANT
    and now <= waiter.since + get_push_window(waiter.lease)
end

-- Converts `waiter`, which has left the queue, into a holder or a reservation.
local function promote_waiter(lock, waiter, suppresses_push)
  local token, is_reserved
  if counter_key and not suppresses_push and accepts_pushed_grant(waiter) then token, is_reserved = draw_token(true) end
  if is_reserved then
    waiter.state, waiter.token = HELD, token
    add_push(lock, waiter.id, PUSH_GRANTED, ' ' .. waiter.attempt .. ' ' .. token)
  else
    waiter.state, waiter.lease = RESERVED, RESERVATION_MS
    if not suppresses_push then add_push(lock, waiter.id, PUSH_RESERVED) end
  end
  waiter.since, waiter.expiry, waiter.index = now, now + waiter.lease, nil
  put_holder(lock, waiter)
end

-- Admits waiters in order, and returns the first that remains. The result is nil if the queue is
-- empty, and may be so if the lock is full. The entry of `claiming_id` is reserved without a push.
local function admit_waiters(lock, claiming_id)
  remove_expired_holders(lock)
  while lock.wakes_head or accepts_holder(lock, 0) or accepts_holder(lock, math.huge) do
    local head = get_first_waiter(lock)
    if not head or lock.remaining_steps == 0 then return head end
    local is_stale = head.expiry <= now or is_disconnected(lock, head)
    local is_admissible = not is_in_grace and head.state ~= INTENT and accepts_holder(lock, head.permits)
    if not (is_stale or is_admissible) then return head end
    lock.remaining_steps = lock.remaining_steps - 1
    remove_entry(lock, head)
    if not is_stale then promote_waiter(lock, head, head.id == claiming_id) end
  end
end

-- Admits waiters after a key's operations, and wakes those whose polls must continue the queue:
-- the head if the lock may become free by expiry, and both ends if admission ran out of steps.
local function advance_queue(lock)
  local head = admit_waiters(lock)
  if not head then return end
  if lock.wakes_head or lock.remaining_steps == 0 then wake_waiter(lock, head) end
  local tail = lock.remaining_steps == 0 and get_indexed_entry(lock, WAITER_PREFIX .. lock.tail)
  if tail and tail ~= head then wake_waiter(lock, tail) end
end

local function remove_intent(lock, id)
  local intent = get_entry(lock, get_client_name(id) .. INTENT_SUFFIX)
  if intent then remove_entry(lock, intent) end
end

local function evict_holder(lock, holder)
  remove_entry(lock, holder)
  add_push(lock, holder.id, PUSH_EVICTED)
end

local function list_holders(lock)
  local holders = {}
  for index = 1, lock.holder_count do
    local holder = get_holder(lock, index)
    if holder and holder.expiry > now then holders[#holders + 1] = holder end
  end
  return holders
end
