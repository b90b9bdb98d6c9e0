-- The operations that do not load the lock.

local function forget(_, companion_key)
  local has_record = call('HGET', companion_key, RECORD_FIELD)
  call('DEL', companion_key)
  if not has_record then return ABSENT end
end

-- Returns the TTL and the raw value, which the client decodes. A foreign value is left out.
local function inspect(key)
  local value, has_other_type = call_if_type_matches('HGET', key, MODE_FIELD)
  if has_other_type then
    value = call_if_type_matches('GET', key)
  elseif not value and not has_value(key) then
    return ABSENT
  end
  local tag, id = match(value or '', '^(%S+)%s(%S+)')
  local ttl = get_remaining_ttl(key, tag == FIELD_TTL_TAG and not has_other_type) or -1
  if tag ~= KEY_TTL_TAG and tag ~= FIELD_TTL_TAG and tag ~= RL1_TAG then return FOUND, {ttl, ''} end
  return FOUND, {ttl, id == HEADER_ID and call('HGETALL', key) or value}
end

key_operation = verb == INSPECT and inspect or forget
