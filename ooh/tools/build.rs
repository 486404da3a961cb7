//! Gives the C library the name that programs record.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libooh.so.1");
}
