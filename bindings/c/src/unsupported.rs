//! Functions that link, say that they are not supported, and fail. Their arguments are left unread.

use std::ffi::{c_int, c_void};

use crate::failure::{FAILURE, Failure, Status, guard};

macro_rules! unsupported {
    ($type:ty = $failure:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            guard::<()>(|| Err(Failure::loud(concat!(stringify!($name), " is not supported"))));
            $failure
        }
    )*};
}

unsupported! {
    Status = FAILURE;
    vmi_translate_sym2v vmi_nested_pagetable_lookup vmi_nested_pagetable_lookup_extended
    vmi_mmap_guest vmi_mmap_guest_pa vmi_mmap_guest_pfns vmi_convert_str_encoding
    vmi_get_xsave_info vmi_get_tsc_info vmi_get_vcpumtrr vmi_request_page_fault
    vmi_alloc_gfn vmi_free_gfn vmi_read_disk vmi_disk_is_bootable vmi_event_listener_required
    vmi_slat_state vmi_slat_control vmi_slat_get_domain_state vmi_slat_set_domain_state
    vmi_slat_create vmi_slat_destroy vmi_slat_switch vmi_slat_change_gfn
    vmi_get_symbol_addr_from_json vmi_get_struct_size_from_json vmi_get_struct_member_offset_from_json
    vmi_get_bitfield_offset_and_size_from_json vmi_get_struct_field_type_name_from_json
}

unsupported! {
    *const c_void = std::ptr::null();
    vmi_translate_v2sym vmi_read_unicode_str vmi_read_unicode_str_pm vmi_read_unicode_str_va
    vmi_get_winver_str vmi_get_last_pagetable_lookup_fault vmi_get_linux_sysmap vmi_get_freebsd_sysmap
    vmi_get_rekall_path vmi_get_os_profile_path vmi_get_disks vmi_get_reg_event
    vmi_get_va_pages vmi_get_nested_va_pages vmi_get_kernel_json
}

unsupported! { c_int = 0; vmi_get_winver vmi_get_winver_manual vmi_init_profile }
unsupported! { u64 = 0; vmi_get_next_available_gfn }
unsupported! { u16 = 0; vmi_get_win_buildnumber }
unsupported! { bool = false; vmi_get_windows_build_info }
unsupported! { () = {}; vmi_free_unicode_str }
