-- Runs the pending operations, grouped by key so that each lock is loaded and saved once.

local function run_on_lock(key, companion_key, operations)
  if not is_acquire then require_writable(key) end
  local lock = load_lock(key, companion_key)
  for _, operation in ipairs(operations) do lock.requesters[operation.id] = is_acquire end
  remove_expired_holders(lock)
  for _, operation in ipairs(operations) do
    local code, value = lock_operation(lock, operation)
    if code then add_result(operation.index, code, value) end
  end
  advance_queue(lock)
  save_counter()
  save_lock(lock)
  if once then once.save_record(lock) end
  if options.interop and lock.is_changed and (verb == RELEASE or verb == EVICT) then
    interop.announce_release(lock)
  end
  for _, push in ipairs(lock.pushes) do try_call('PUBLISH', push[1], push[2]) end
end

local function run_on_key(key, operations)
  local companion_key = options.has_companion and KEYS[operation_count + operations[1].index]
  if lock_operation then return run_on_lock(key, companion_key, operations) end
  for _, operation in ipairs(operations) do
    local code, value = key_operation(key, companion_key)
    if code then add_result(operation.index, code, value) end
  end
end

-- Returns the code and value that refuse every operation of this call, if any.
local function find_rejection()
  if verb == REJECT then return MISCONFIGURED, ARGV[#ARGV] end
  if is_late and verb ~= RENEW and verb ~= RELEASE and verb ~= INSPECT then return LATE end
  if not is_acquire then return nil end
  if is_in_grace then return IN_GRACE, math.ceil((ARGV[4] - clock_us) / 1000) end
  if mark_key then return check_quorum_mark(mark_key, now, get_initial_expiry(now) - now) end
end

local rejection_code, rejection_value = find_rejection()
local keys, operations_by_key = {}, {}
for position = 1, pending and #pending or operation_count do
  local index = pending and pending[position] or position
  local key = KEYS[index]
  if rejection_code then
    add_result(index, rejection_code, rejection_value)
  elseif operations_by_key[key] then
    table.insert(operations_by_key[key], parse_operation(index))
  else
    keys[#keys + 1], operations_by_key[key] = key, {parse_operation(index)}
  end
end
for _, key in ipairs(keys) do
  local is_ok, failure = pcall(run_on_key, key, operations_by_key[key])
  -- A later result for the same index replaces an earlier one.
  for _, operation in ipairs(is_ok and {} or operations_by_key[key]) do
    add_result(operation.index, FAILED, type(failure) == 'table' and failure.err or tostring(failure))
  end
end
return reply
