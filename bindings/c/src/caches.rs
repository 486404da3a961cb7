//! Nothing is cached that a program could flush or should add to. Their arguments are left unread.

macro_rules! harmless {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

harmless! {
    vmi_v2pcache_flush vmi_v2pcache_add vmi_v2pcache_nested_flush vmi_v2pcache_nested_add
    vmi_symcache_flush vmi_symcache_add vmi_rvacache_flush vmi_rvacache_add
    vmi_pidcache_flush vmi_pidcache_add vmi_pagecache_flush
}
