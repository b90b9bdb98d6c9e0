-- The fast paths of a renewal and an acquire.

-- Returns whether the TTL was set. It has no upvalues, which would make its closure more expensive.
local function set_fast_ttl(call, key, ttl, has_field_ttl)
  if not has_field_ttl then return call('PEXPIRE', key, ttl) == 1 end
  return call('HPEXPIRE', key, ttl, 'FIELDS', '1', MODE_FIELD)[1] == 1
end

if is_fast and verb == RENEW then
  for index = 1, operation_count do
    mode_value = try_call('HGET', KEYS[index], MODE_FIELD)
    if not mode_value or mode_value.err or find(mode_value, ARGV[HEADER_ARGUMENT_COUNT + index], 1, true) ~= 1
      or not set_fast_ttl(try_call, KEYS[index], ttl_argument, route == ROUTE_FIELD_TTL) then
      pending = pending or {}
      pending[#pending + 1] = index
    end
  end
  if not pending then return 0 end
end

local time = redis.call('TIME')
local clock_text = time[1] .. (#time[2] == 6 and time[2] or string.sub('00000' .. time[2], -6))
local clock_us = clock_text + 0
local is_late, is_in_grace = clock_us > ARGV[3] + 0, ARGV[4] ~= '0' and clock_us < ARGV[4] + 0
local is_acquire = verb == ACQUIRE or verb == ACQUIRE_RESERVING
local reply_head = clock_us

-- Draws and records a token, which is usually the clock. Returns nil, and leaves the counter as it
-- was, if that is invalid or leads the clock by too much.
local function draw_fast_token(counter_key, time_text, time_us, reserves_handoffs)
  local reserved_count = reserves_handoffs and MAX_LOCAL_HANDOFFS or 0
  local last_token = reserves_handoffs and string.format('%.0f', time_us + reserved_count) or time_text
  local previous = redis.pcall('SET', counter_key, last_token, 'GET')
  if previous and previous.err then return nil end
  local token = (tonumber(previous or 0) or math.huge) + 1
  if token <= time_us then return time_text end
  local is_valid = token - time_us < MAX_COUNTER_LEAD_US
  redis.call('SET', counter_key, is_valid and string.format('%.0f', token + reserved_count) or previous)
  return is_valid and string.format('%.0f', token) or nil
end

if is_fast and is_acquire and not (is_late or is_in_grace) then
  local now_text = string.sub(clock_text, 1, -4)
  local counter_key, mark_key = KEYS[operation_count + 1], KEYS[operation_count + 2]
  local existing_count = try_call('EXISTS', unpack(KEYS, 1, operation_count))
  local may_grant = existing_count == 0 or (type(existing_count) == 'number' and existing_count < operation_count)
  local token_text
  if may_grant and mark_key then
    -- A member that lost its counter has recorded no token later than `ready_at`.
    local rejection, ready_at = check_quorum_mark(mark_key, now_text + 0, ttl_argument + 0)
    may_grant = not rejection
    if may_grant then
      local counter = math.max(tonumber(redis.call('GET', counter_key)) or 0, ready_at * 1000)
      local token = math.max(counter + 1, ARGV[6] == '0' and clock_us or ARGV[6] + 0)
      local reserved = token + (verb == ACQUIRE and 0 or MAX_LOCAL_HANDOFFS)
      may_grant = not try_call('SET', counter_key, string.format('%.0f', reserved)).err
      token_text = string.format('%.0f', token)
    end
  elseif may_grant then
    token_text = draw_fast_token(counter_key, clock_text, clock_us, verb == ACQUIRE_RESERVING)
    may_grant = token_text ~= nil
  end
  if may_grant then
    if token_text ~= clock_text then reply_head = clock_text .. ' ' .. token_text end
    local suffix = ' ' .. HELD .. ' ' .. token_text .. ' ' .. now_text
    for index = 1, operation_count do
      local key = KEYS[index]
      local is_created = (existing_count == 0 or try_call('EXISTS', key) == 0)
        and try_call('HSETNX', key, MODE_FIELD, ARGV[HEADER_ARGUMENT_COUNT + index] .. suffix) == 1
      if not (is_created and set_fast_ttl(try_call, key, ttl_argument, route == ROUTE_FIELD_TTL)) then
        if is_created then redis.call('DEL', key) end
        pending = pending or {}
        pending[#pending + 1] = index
      end
    end
    if not pending then return reply_head end
  end
end
