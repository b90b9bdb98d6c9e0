-- The release operation.

local function release(lock, operation)
  local entry = get_live_entry(lock, operation.id)
  if once then once.finish_record(lock, operation, entry and entry.state == HELD) end
  if not entry then return ABSENT end
  local expiry = get_minimum_expiry(entry.since)
  if options.is_used and (entry.state == HELD or entry.state == KEPT) and expiry > now then
    invalidate_summary(lock, entry)
    entry.state, entry.expiry, entry.lease = KEPT, expiry, entry.lease + expiry - entry.expiry
    put_holder(lock, entry)
    lock.wakes_head = true
  elseif get_entry(lock, operation.id) then
    remove_entry(lock, entry)
  end
end

lock_operation = release
