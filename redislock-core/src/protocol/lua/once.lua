-- `once` records, which are stored in a lock's companion key. A record's content is a type letter
-- followed by the value or the reason.

local function get_record(lock)
  if lock.record == nil then
    local value = call('HGET', lock.companion_key, RECORD_FIELD)
    local owner, fingerprint, content = match(value or '', '^(%S+) (%S*) (.*)')
    lock.record = owner and {owner = owner, fingerprint = fingerprint, content = content} or false
  end
  return lock.record
end

local function save_record(lock)
  if not lock.is_record_changed then return end
  local key, record = lock.companion_key, lock.record
  if not record then return call('DEL', key) end
  if options.has_field_ttl then prepare_field_ttls(key) end
  call('HSET', key, RECORD_FIELD, record.owner .. ' ' .. record.fingerprint .. ' ' .. record.content)
  set_ttl(key, RECORD_FIELD, record.expiry, options.has_field_ttl)
end

-- The record expires the `once` duration after `start`.
local function write_record(lock, operation, content, start)
  lock.record = {
    owner = operation.id, fingerprint = operation.fingerprint, content = content, expiry = start + operation.once_ttl,
  }
  lock.is_record_changed = true
end

local function owns_record(lock, operation)
  local record = get_record(lock)
  return record and record.owner == operation.id
end

-- Records that the body of `holder` has started.
local function start_record(lock, operation, holder)
  write_record(lock, operation, RECORD_UNFINISHED, holder.expiry)
end

local function dismiss_once_waiters(lock)
  dismiss_waiters(lock, function(waiter) return waiter.state == WAITS_FOR_RECORD end)
end

local function finish_record(lock, operation, is_holder)
  if not (owns_record(lock, operation) or (is_holder and not get_record(lock))) then return end
  if not options.is_used or operation.result == RECORD_FAILED then
    lock.record, lock.is_record_changed = false, true
  elseif operation.result ~= RECORD_UNFINISHED then
    write_record(lock, operation, operation.result, now)
    dismiss_once_waiters(lock)
  end
end

-- Returns the content that answers an acquire instead of a grant or a queue entry.
local function find_recorded_answer(lock, operation)
  local record = get_record(lock)
  if not record then return nil end
  if record.fingerprint ~= operation.fingerprint then return RECORD_MISMATCH end
  if record.content ~= RECORD_UNFINISHED then return record.content end
  local owner = get_live_entry(lock, record.owner)
  local is_running = owner and owner.state == HELD
  if is_running or operation.reruns_unfinished or record.owner == operation.id then return nil end
  -- A replica may lack the result.
  require_writable(lock.key)
  return RECORD_UNFINISHED
end

-- Returns the content that answers an acquire, if any, and then removes its queue entry.
local function replay_record(lock, operation)
  local content = find_recorded_answer(lock, operation)
  local entry = content and get_live_entry(lock, operation.id)
  if entry and entry.state ~= HELD and entry.state ~= KEPT then
    remove_entry(lock, entry)
    if content ~= RECORD_MISMATCH then dismiss_once_waiters(lock) end
  end
  return content
end

-- A stored result is never replaced.
local function restore_record(lock, operation, holder)
  local record = get_record(lock)
  if not record or record.content == RECORD_UNFINISHED then start_record(lock, operation, holder) end
end

once = {
  owns_record = owns_record, start_record = start_record, finish_record = finish_record,
  replay_record = replay_record, restore_record = restore_record, save_record = save_record,
}
