-- The fast paths serve a key that has no other holder and no waiter. They run before the rest of
-- the script is defined, because a closure costs as much as a command. Whatever they cannot finish
-- is left to the general path. The release comes first, since it needs no clock.
--
-- `script/mod.rs` describes KEYS, ARGV and the reply. `script/source.rs` defines the constants.
local try_call, find, KEYS, ARGV = redis.pcall, string.find, KEYS, ARGV
local verb, ttl_argument, route = ARGV[1], ARGV[2], ARGV[5]
local operation_count = (#ARGV - HEADER_ARGUMENT_COUNT) / (route == ROUTE_DETAILED and 2 or 1)
local is_fast = route == ROUTE_KEY_TTL or route == ROUTE_FIELD_TTL
-- The indexes of the operations that a fast path left; nil if none ran.
local pending
-- The reply to the latest read of a `mode` field: its value, false, or an error.
local mode_value

if is_fast and verb == RELEASE then
  -- Consecutive keys share one DEL.
  local first_index = 1
  for index = 1, operation_count do
    mode_value = try_call('HGET', KEYS[index], MODE_FIELD)
    if not mode_value or mode_value.err or find(mode_value, ARGV[HEADER_ARGUMENT_COUNT + index], 1, true) ~= 1 then
      if first_index < index then redis.call('DEL', unpack(KEYS, first_index, index - 1)) end
      first_index, pending = index + 1, pending or {}
      pending[#pending + 1] = index
    end
  end
  if first_index <= operation_count then redis.call('DEL', unpack(KEYS, first_index, operation_count)) end
  if not pending then return 0 end
end
