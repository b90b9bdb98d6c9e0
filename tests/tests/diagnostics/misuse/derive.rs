//! Misuse of `#[derive(RedisLockable)]`.

use redislock_core::RedisLockable;

#[derive(RedisLockable)]
struct WithoutFields;
//~ WithoutFields => add a field, or use a `global` lock

#[derive(RedisLockable)]
union Union {
    //~ union => implement it by hand
    id: u64,
}

#[derive(RedisLockable)]
struct FieldWithoutKey {
    id: u64,
    parent: Option<u64>,
    //~ Option => `Option<u64>` cannot be part of a lock key => select a field
}

#[derive(RedisLockable)]
struct JsonField(serde_json::Value);
//~ serde_json => cannot be part of a lock key

#[derive(RedisLockable)]
struct PathOnField {
    #[lock_param("0")]
    //~ #[lock_param("0")] => takes no arguments; derive `RedisLockable` for the field's type
    id: (u64,),
}

#[derive(RedisLockable)]
#[lock_param("id")]
//~ #[lock_param("id")] => move this to a field
struct MarkerOnType {
    id: u64,
}

#[derive(RedisLockable)]
enum MarkerOnVariant {
    #[lock_param]
    //~ #[lock_param] => move #[lock_param] to a field
    Card(u64),
}
