-- The fast path of a contended exclusive lock: one operation on a key that has one holder and a
-- queue. It stores exactly what the general path would, at a third of the cost, and leaves every
-- other case to it. The lock is unchanged until the `HSET` at the end has succeeded.
local format, match = string.format, string.match
local key, options_text, now_text = KEYS[1], ARGV[HEADER_ARGUMENT_COUNT], string.sub(clock_text, 1, -4)
local now, id, request = now_text + 0, match(ARGV[HEADER_ARGUMENT_COUNT + 1], '^%S+ (%S+) (.*)')
local header_prefix = KEY_TTL_TAG .. ' ' .. HEADER_ID .. ' 1 1 1 '

local function read_field(hash_key, field)
  local value = redis.pcall('HGET', hash_key, field)
  return value and not value.err and value or ''
end

local header = mode_value and not mode_value.err and mode_value or read_field(key, MODE_FIELD)
local sweep_at, holder_expiry, head, tail, waiter_count, queue_expiry
if find(header, header_prefix, 1, true) == 1 then
  sweep_at, holder_expiry, head, tail, waiter_count, queue_expiry =
    match(header, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+)$', #header_prefix + 1)
end
local state = sweep_at and now < sweep_at + 0 and waiter_count + 0 > 1 and string.sub(read_field(key, id), 1, 1)
-- A case that applies sets the reply, and the entry to store with its index field.
local fast_reply, entry_id, entry, index_field, head_field, channel, push

if state == '' and is_acquire and not is_late then
  local notification = match(options_text, '^' .. FLAG_QUEUE .. ' (%S)')
  if (notification == WAITS_FOR_GRANT or notification == WAITS_FOR_RESERVATION) and waiter_count + 1 < MAX_ENTRIES then
    local interval, lifetime, factor = get_poll_timing(math.min(tail + 1 - head, waiter_count + 0))
    local expiry = format('%.0f', now + lifetime)
    tail, waiter_count = tostring(tail + 1), waiter_count + 1
    if queue_expiry + 0 < now + lifetime then queue_expiry = expiry end
    entry_id, index_field = id, WAITER_PREFIX .. tail
    entry = notification .. ' 0 ' .. now_text .. ' ' .. expiry .. ' ' .. tail .. ' ' .. request
    fast_reply = {clock_us, 0, BUSY, factor == 1 and math.min(interval, sweep_at - now) or interval}
  end
elseif state == RESERVED and is_acquire and not is_late then
  local token = draw_fast_token(KEYS[2], clock_text, clock_us, verb == ACQUIRE_RESERVING)
  if token then
    holder_expiry = format('%.0f', now + ttl_argument)
    sweep_at, entry_id, index_field = holder_expiry, id, HOLDER_PREFIX .. '1'
    entry = HELD .. ' ' .. token .. ' ' .. now_text .. ' ' .. holder_expiry .. ' 1 ' .. request
    fast_reply = token == clock_text and clock_us or clock_text .. ' ' .. token
  end
elseif state == HELD and verb == RELEASE then
  head_field = WAITER_PREFIX .. head
  local next_id = read_field(key, head_field)
  local next_state, since, expiry, lease, attempt, rest =
    match(read_field(key, next_id), '^(%S) %S+ (%S+) (%S+) %S+ 1 (%S+) (%S+)(.*)')
  local client, acquisition = match(next_id, '^([^/]*)/(.*)')
  channel = (next_state == WAITS_FOR_GRANT or next_state == WAITS_FOR_RESERVATION) and expiry + 0 > now
    and match(options_text, '^%S* %S %S %S+ %S+ %S+ %S+ (.*)') .. client
  if channel and try_call('PUBSUB', 'NUMSUB', channel)[2] ~= 0 then
    local is_grant = KEYS[2] and next_state == WAITS_FOR_GRANT and now <= since + get_push_window(lease + 0)
    local token = not is_grant and '0' or draw_fast_token(KEYS[2], clock_text, clock_us, true)
    -- This changes nothing. It shows that HDEL is allowed, and admits the next writes at `maxmemory`.
    if token and try_call('HDEL', key, UNUSED_FIELD) == 0 then
      local held_lease = is_grant and lease or RESERVATION_MS
      head, waiter_count, holder_expiry = head + 1, waiter_count - 1, format('%.0f', now + held_lease)
      sweep_at, entry_id, index_field = holder_expiry, next_id, HOLDER_PREFIX .. '1'
      entry = (is_grant and HELD or RESERVED) .. ' ' .. token .. ' ' .. now_text .. ' ' .. holder_expiry
        .. ' 1 1 ' .. held_lease .. ' ' .. attempt .. rest
      push = is_grant and PUSH_GRANTED .. ' ' .. acquisition .. ' ' .. attempt .. ' ' .. token
        or PUSH_RESERVED .. ' ' .. acquisition
      fast_reply = clock_us
    end
  end
end

if fast_reply then
  local new_header = header_prefix .. sweep_at .. ' ' .. holder_expiry .. ' ' .. head .. ' ' .. tail
    .. ' ' .. waiter_count .. ' ' .. queue_expiry
  -- The general path reports a refusal.
  if type(try_call('HSET', key, MODE_FIELD, new_header, entry_id, entry, index_field, entry_id)) == 'number' then
    if push then redis.call('HDEL', key, id, head_field) end
    redis.call('PEXPIRE', key, format('%.0f', math.max(holder_expiry + 0, queue_expiry + 0) - now))
    if push then try_call('PUBLISH', channel, push) end
    return fast_reply
  end
end
