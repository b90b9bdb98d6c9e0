//! A model of Redisson's `RLock` and read-write lock. It is not Redisson: it reproduces the key
//! layout, the commands and the unlock message.

use redislock_tests::Server;

const HOLDER_FIELD: &str = "0b1f6f0e-6d1c-4b7a-9a52-3f0c2d8e7a11:42";

/// `ARGV[2]` is the mode of a read-write lock, or empty for an `RLock`.
const ACQUIRE: &str = "
    local key, holder, mode = KEYS[1], ARGV[1], ARGV[2]
    local is_free
    if mode == '' then is_free = redis.call('EXISTS', key) == 0
    else is_free = not redis.call('HGET', key, 'mode') end
    if not is_free and redis.call('HEXISTS', key, holder) == 0 then return redis.call('PTTL', key) end
    if mode ~= '' then redis.call('HSET', key, 'mode', mode) end
    redis.call('HINCRBY', key, holder, 1)
    redis.call('PEXPIRE', key, 30000)";

/// Returns `None` on success, and the key's TTL if it is busy. Panics on an error reply.
pub fn try_acquire(server: &Server, key: &str, mode: &str) -> Option<i64> {
    server.try_call(&["EVAL", ACQUIRE, "1", key, HOLDER_FIELD, mode]).unwrap()
}

/// The channel on which a waiter expects the message `0`.
pub fn get_unlock_channel(key: &str) -> String {
    if key.contains('{') {
        format!("redisson_lock__channel:{key}")
    } else {
        format!("redisson_lock__channel:{{{key}}}")
    }
}
