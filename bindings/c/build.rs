//! Gives the library the name that programs built for LibVMI ask the loader for.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvmi.so.0");
}
