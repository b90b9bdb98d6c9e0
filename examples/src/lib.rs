//! The programs are in `src/bin`. This library only makes the manual's examples into doctests.
#![cfg(doctest)]

macro_rules! include_pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

include_pages! {
    readme: "README.md",
    readme_chinese: "README.zh-CN.md",
    attribute: "docs/attribute.md",
    recipes: "docs/recipes.md",
    keys: "docs/keys.md",
    guards: "docs/guards.md",
    settings: "docs/settings.md",
    guarantees: "docs/guarantees.md",
    testing: "docs/testing.md",
    operations: "docs/operations.md",
    spring: "docs/spring.md",
}
