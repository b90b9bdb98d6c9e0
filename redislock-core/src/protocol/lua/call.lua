-- What the operations of one call share: options, the reply and the fencing counter.
-- Times are server milliseconds unless a name ends in `_us`.
local call, format, match = redis.call, string.format, string.match
local floor, min, max = math.floor, math.min, math.max
local now = floor(clock_us / 1000)

local function parse_options(text)
  local flags, notification, interop, lease, at_least, at_most, period, prefix =
    match(text, '^(%S*) (%S) (%S) (%S+) (%S+) (%S+) (%S+) (.*)')
  return {
    has_field_ttl = match(flags, FLAG_FIELD_TTL), has_companion = match(flags, FLAG_COMPANION),
    has_once = match(flags, FLAG_ONCE), queues = match(flags, FLAG_QUEUE), is_used = match(flags, FLAG_USED),
    notification = notification, interop = interop ~= NO_INTEROP and interop, prefix = prefix,
    ttl = ttl_argument + 0, renewal_lease = lease + 0,
    hold_at_least = at_least + 0, hold_at_most = at_most + 0, period = period + 0,
  }
end

local options = parse_options(ARGV[HEADER_ARGUMENT_COUNT])
local internal_key_offset = operation_count * (options.has_companion and 2 or 1)
local counter_key, mark_key = KEYS[internal_key_offset + 1], KEYS[internal_key_offset + 2]
local reply = {reply_head}

-- The conditional files assign these. An operation returns a result code and a value, or nothing
-- for success. It takes either a loaded lock and the operation, or the key and its companion.
local once, interop, lock_operation, key_operation

local function parse_operation(index)
  local operation = {index = index}
  operation.id, operation.request = match(ARGV[HEADER_ARGUMENT_COUNT + index], '^%S+ (%S+) (.*)')
  if route == ROUTE_DETAILED then
    local token, age, once_ttl, reruns, fingerprint, result = match(
      ARGV[HEADER_ARGUMENT_COUNT + operation_count + index], '^(%S*) (%S+) (%S+) (%S) (%S*) (.*)')
    operation.token, operation.age = token ~= '' and token, age + 0
    operation.once_ttl, operation.reruns_unfinished = once_ttl + 0, reruns == '1'
    operation.fingerprint, operation.result = fingerprint, result
  end
  return operation
end

local function add_result(index, code, value)
  local length = #reply
  reply[length + 1], reply[length + 2], reply[length + 3] = index - 1, code, value or 0
end

-- An integer conversion would overflow on a 32-bit server, and the default one may use an exponent.
local function format_integer(number)
  return format('%.0f', number)
end

local function get_client_name(id)
  return match(id, '^[^/]*')
end

-- Like `call`, but returns nil and true if the key has another type.
local function call_if_type_matches(...)
  local result = try_call(...)
  if type(result) ~= 'table' or not result.err then return result end
  if not match(result.err, 'WRONGTYPE') then error(result) end
  return nil, true
end

-- Sends a write that changes nothing, so that a replica fails instead of answering from stale
-- data. At `maxmemory` it fails an acquire, and lets the later writes of any other verb through.
local is_writable
local function require_writable(key)
  if is_writable then return end
  if is_acquire then call('SET', counter_key, '0', 'NX') else call_if_type_matches('HDEL', key, UNUSED_FIELD) end
  is_writable = true
end

local counter, stored_counter, last_token

local function load_counter()
  if not counter then
    counter = tonumber(call('GET', counter_key)) or 0
    stored_counter = counter
  end
  return counter
end

local function raise_counter(value)
  counter = max(load_counter(), value)
end

-- Makes every later token exceed `token` and its local handoffs.
local function record_token(token)
  raise_counter(token + MAX_LOCAL_HANDOFFS)
  last_token = nil
end

local function save_counter()
  if counter == stored_counter then return end
  call('SET', counter_key, format_integer(counter))
  stored_counter = counter
end

-- Returns a new token, and whether the tokens for local handoffs are reserved after it. The grants
-- of one call never follow each other on a key, so their reserved ranges may overlap.
local function draw_token(reserve_tokens)
  last_token = max((last_token or load_counter()) + 1, clock_us)
  local lead_us = last_token - clock_us
  local is_reserved = reserve_tokens and (lead_us < MAX_COUNTER_LEAD_US or lead_us > CLOCK_STEP_US)
  raise_counter(last_token + (is_reserved and MAX_LOCAL_HANDOFFS or 0))
  return format_integer(last_token), is_reserved
end

-- The time until which a used grant made at `granted_at` keeps the key.
local function get_minimum_expiry(granted_at)
  local period, period_end = options.period, 0
  if period > 0 then
    local early = min(floor(period / EARLY_WINDOW_DIVISOR), MAX_EARLY_MS)
    period_end = (floor((granted_at + early) / period) + 1) * period - early
  end
  return max(period_end, granted_at + options.hold_at_least)
end

local function get_initial_expiry(granted_at)
  return max(get_minimum_expiry(granted_at), granted_at + options.ttl)
end

-- The expiry that a renewal asks for, which is not in the future without the watchdog.
local function get_renewed_expiry(granted_at)
  local expiry = now + options.renewal_lease
  return options.hold_at_most > 0 and min(expiry, granted_at + options.hold_at_most) or expiry
end
