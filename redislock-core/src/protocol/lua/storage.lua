-- Loads and saves a lock. The `mode` field has either the only holder (the compact form) or the
-- header of the entries (the expanded form). A key is never deleted in order to be rewritten,
-- because a migrating cluster slot would refuse the second step.

-- Returns the TTL of the key or else of its `mode` field; nil if neither has one.
local function get_remaining_ttl(key, has_field_ttl)
  local ttl = call('PTTL', key)
  if ttl < 0 and has_field_ttl then ttl = call('HPTTL', key, 'FIELDS', '1', MODE_FIELD)[1] end
  return ttl >= 0 and max(ttl, 1) or nil
end

local function load_header(lock, text)
  local holder_count, min_permits, max_permits, sweep_at, holder_expiry, head, tail, waiter_count, queue_expiry =
    match(text, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)')
  lock.holder_count, lock.min_permits, lock.max_permits = holder_count + 0, min_permits + 0, max_permits + 0
  lock.sweep_at, lock.holder_expiry, lock.queue_expiry = sweep_at + 0, holder_expiry + 0, queue_expiry + 0
  lock.head, lock.tail, lock.waiter_count = head + 0, tail + 0, waiter_count + 0
  lock.is_expanded, lock.stored_tail = true, lock.tail
end

local function load_only_holder(lock, id, text)
  local request, state, token, since = match(text, '^(.*) (%S) (%S+) (%S+)$')
  local holder = create_entry(id, request, state, token, since + 0)
  local ttl = get_remaining_ttl(lock.key, lock.has_field_ttl)
  -- Before Redis 7.2 the clock advances during a script, so `now + ttl` could end the lease early.
  local time_after = call('TIME')
  holder.expiry = time_after[1] * 1000 + floor(time_after[2] / 1000) + (ttl or holder.lease)
  put_holder(lock, holder)
  -- A key that someone made persistent gets its TTL back.
  lock.is_changed = not ttl
end

-- Whether `key` has a value. A hash whose fields have all expired exists until the server reclaims it.
local function has_value(key)
  local ttl = call('PTTL', key)
  return ttl >= 0 or (ttl == -1 and not (options.has_field_ttl and #call('HKEYS', key) == 0))
end

local function load_lock(key, companion_key)
  local lock = {
    key = key, companion_key = companion_key, fields = {}, changed_fields = {}, pushes = {}, requesters = {},
    holder_count = 0, min_permits = 0, max_permits = 0, sweep_at = 0, holder_expiry = 0,
    head = 1, tail = 0, stored_tail = 0, waiter_count = 0, queue_expiry = 0,
    remaining_steps = MAX_ADMISSION_STEPS,
  }
  local value, has_other_type = call_if_type_matches('HGET', key, MODE_FIELD)
  if has_other_type and (options.interop == INTEROP_SETNX or verb == EVICT) then
    value = call_if_type_matches('GET', key)
  end
  local tag, id, text = match(value or '', '^(%S+) (%S+) (.*)')
  if tag == KEY_TTL_TAG or tag == FIELD_TTL_TAG then
    lock.is_string, lock.has_field_ttl = has_other_type, tag == FIELD_TTL_TAG
    if id == HEADER_ID then load_header(lock, text) else load_only_holder(lock, id, text) end
  else
    lock.is_foreign = has_other_type or has_value(key)
    lock.is_string, lock.has_field_ttl = options.interop == INTEROP_SETNX, options.has_field_ttl
  end
  return lock
end

-- Removes the key's TTL. It precedes `HSET`, so that an ACL that denies either command fails the
-- call before it leaves fields that never expire.
local function prepare_field_ttls(key)
  call('HPEXPIRE', key, '1', 'FIELDS', '1', UNUSED_FIELD)
  call('PERSIST', key)
end

-- Sets the TTL of `field`, or the key's.
local function set_ttl(key, field, expiry, has_field_ttl)
  local ttl = format_integer(max(expiry - now, 1))
  if not has_field_ttl then return call('PEXPIRE', key, ttl) end
  call('HPEXPIRE', key, ttl, 'FIELDS', '1', field)
end

-- Splits `arguments`, because `unpack` is limited by the Lua stack.
local function call_in_chunks(command, key, arguments)
  for first = 1, #arguments, MAX_COMMAND_ARGUMENTS do
    call(command, key, unpack(arguments, first, min(first + MAX_COMMAND_ARGUMENTS - 1, #arguments)))
  end
end

local function write_changed_fields(lock, mode_value, expiry)
  local assignments, deletions, written_entries = {MODE_FIELD, mode_value}, {}, {}
  for field in pairs(lock.changed_fields) do
    local entry = lock.fields[field]
    if entry then
      local is_index = field ~= entry.id
      assignments[#assignments + 1] = field
      assignments[#assignments + 1] = is_index and entry.id or encode_entry(entry)
      if lock.has_field_ttl and not is_index then written_entries[#written_entries + 1] = entry end
    elseif lock.is_expanded then
      deletions[#deletions + 1] = field
    end
  end
  if lock.has_field_ttl then prepare_field_ttls(lock.key) end
  call_in_chunks('HSET', lock.key, assignments)
  set_ttl(lock.key, MODE_FIELD, expiry, lock.has_field_ttl)
  for _, entry in ipairs(written_entries) do
    -- An expired reservation must stay readable, since it identifies an unresponsive client.
    local field_expiry = entry.state == RESERVED and max(entry.expiry, lock.queue_expiry) or entry.expiry
    call('HPEXPIRE', lock.key, format_integer(max(field_expiry - now, 1)), 'FIELDS', '2', entry.id, get_index_field(entry))
  end
  call_in_chunks('HDEL', lock.key, deletions)
end

-- Marks every entry as changed, so that it gets a field TTL. A key never converts back.
local function convert_to_field_ttl(lock)
  lock.has_field_ttl = true
  for _, field in ipairs(lock.is_expanded and call('HKEYS', lock.key) or {}) do
    local entry = match(field, '/') and get_entry(lock, field)
    if entry then put_entry(lock, entry) end
  end
end

local function write_compact_form(lock, tag, holder)
  local value = format('%s %s ', tag, holder.id) .. encode_request(holder)
    .. format(' %s %s %.0f', holder.state, holder.token, holder.since)
  if lock.is_string then return call('SET', lock.key, value, 'PX', format_integer(holder.expiry - now)) end
  set_field(lock, holder.id, false)
  set_field(lock, get_index_field(holder), false)
  write_changed_fields(lock, value, holder.expiry)
end

local function write_expanded_form(lock, tag)
  if lock.holder_count == 0 then lock.min_permits, lock.sweep_at, lock.holder_expiry = 0, 0, 0 end
  local header = format('%s %s %.0f %.0f %.0f %.0f %.0f %.0f %.0f %.0f %.0f', tag, HEADER_ID,
    lock.holder_count, lock.min_permits, lock.max_permits, lock.sweep_at, lock.holder_expiry,
    lock.head, lock.tail, lock.waiter_count, lock.queue_expiry)
  write_changed_fields(lock, header, max(lock.holder_expiry, lock.queue_expiry))
end

local function save_lock(lock)
  if not lock.is_changed then return end
  local has_waiters = lock.head <= lock.tail
  if lock.holder_count == 0 and not has_waiters then return call('DEL', lock.key) end
  if options.has_field_ttl and not (lock.has_field_ttl or lock.is_string) then convert_to_field_ttl(lock) end
  local tag = lock.has_field_ttl and FIELD_TTL_TAG or KEY_TTL_TAG
  local only_holder = lock.holder_count == 1 and not has_waiters and get_holder(lock, 1)
  if only_holder and (only_holder.state == HELD or lock.is_string) then
    write_compact_form(lock, tag, only_holder)
  else
    write_expanded_form(lock, tag)
  end
end
