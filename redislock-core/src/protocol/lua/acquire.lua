-- The acquire operation.

-- Creates or refreshes a queue entry, and returns the result of the acquire. A poll that would
-- change nothing of importance writes nothing.
local function enqueue(lock, waiter, existing)
  if not existing and lock.holder_count + lock.waiter_count >= MAX_ENTRIES then return ENTRY_LIMIT end
  waiter.index = existing and existing.index or nil
  local rank = min((waiter.index or lock.tail + 1) - lock.head, lock.waiter_count)
  local interval, lifetime, factor = get_poll_timing(rank)
  waiter.expiry = now + lifetime
  local is_current = existing and existing.state == waiter.state and existing.caller_count == waiter.caller_count
    and existing.expiry >= now + interval + POLL_MARGIN_MS and not accepts_pushed_grant(existing)
  if not is_current then put_waiter(lock, waiter) end
  local delay = interval
  if lock.remaining_steps == 0 then
    delay = BACKLOG_POLL_INTERVAL_MS
  elseif waiter.state == WAITS_BY_POLLING then
    delay = min(factor * UNSUBSCRIBED_POLL_INTERVAL_MS, POLL_INTERVAL_MS)
  end
  if factor == 1 and lock.holder_count > 0 then delay = min(delay, lock.sweep_at - now) end
  return BUSY, delay
end

-- Returns whether the intents on a quorum member allow the acquire of `candidate`. A waiting
-- writer's intent keeps new readers out and refuses a new writer once, or else the last holder would
-- win every race. It outlasts a grant, which may be a minority's, until the token is written back.
local function update_intent(lock, operation, candidate, has_intents)
  if candidate.permits == 0 then return not has_intents end
  if not options.queues or (lock.holder_count == 0 and not has_intents) then
    remove_intent(lock, operation.id)
    return true
  end
  local id = get_client_name(operation.id) .. INTENT_SUFFIX
  local existing = get_live_entry(lock, id)
  local intent = existing or create_entry(id, operation.request, INTENT, '0', now)
  intent.expiry, intent.caller_count = now + INTENT_TTL_MS, candidate.caller_count
  put_waiter(lock, intent)
  return existing or not has_intents
end

local function grant(lock, operation, holder, existing)
  local is_reserved = false
  if existing and existing.state == HELD then
    holder.token = existing.token
  else
    holder.token, is_reserved = draw_token(verb == ACQUIRE_RESERVING)
  end
  holder.state, holder.expiry, holder.index = HELD, get_initial_expiry(now), existing and existing.index or nil
  holder.lease = holder.expiry - now
  put_holder(lock, holder)
  if once then once.start_record(lock, operation, holder) end
  return is_reserved and GRANTED_RESERVING or GRANTED, holder.token
end

local function acquire(lock, operation)
  local content = once and once.replay_record(lock, operation)
  if content then return RECORDED, content end
  require_writable(lock.key)
  local unqueued_delay = options.interop and INTEROP_POLL_INTERVAL_MS or UNSUBSCRIBED_POLL_INTERVAL_MS
  if lock.is_foreign then return BUSY, unqueued_delay end
  get_live_entry(lock, operation.id)
  local has_waiters = admit_waiters(lock, operation.id) ~= nil
  local existing = get_entry(lock, operation.id)
  local candidate = create_entry(operation.id, operation.request, options.notification, '0', now)
  if existing and existing.state == KEPT then return BUSY, min(existing.expiry - now, POLL_INTERVAL_MS) end
  if existing and not is_waiter(existing) then return grant(lock, operation, candidate, existing) end
  local is_unqueued = options.notification == INTENT
  local is_next = not has_waiters
  if is_unqueued then is_next = update_intent(lock, operation, candidate, has_waiters) end
  if is_next and not existing and accepts_holder(lock, candidate.permits) then
    local yield_delay = options.interop and interop.get_yield_delay(lock)
    if yield_delay then return BUSY, yield_delay end
    return grant(lock, operation, candidate)
  end
  if options.queues and not (is_unqueued or options.interop) then return enqueue(lock, candidate, existing) end
  if existing then remove_entry(lock, existing) end
  return BUSY, unqueued_delay
end

lock_operation = acquire
