/* Part of libvmi.h. These link, print that they are not supported, and return VMI_FAILURE, NULL or 0. */
#ifndef LIBVMI_UNSUPPORTED_H
#define LIBVMI_UNSUPPORTED_H

#include <libvmi/libvmi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Windows, and other systems' files. */

typedef enum win_ver {
    VMI_OS_WINDOWS_NONE, VMI_OS_WINDOWS_UNKNOWN, VMI_OS_WINDOWS_2000, VMI_OS_WINDOWS_XP, VMI_OS_WINDOWS_2003,
    VMI_OS_WINDOWS_VISTA, VMI_OS_WINDOWS_2008, VMI_OS_WINDOWS_7, VMI_OS_WINDOWS_8, VMI_OS_WINDOWS_10
} win_ver_t;
typedef struct { win_ver_t version; uint16_t buildnumber, major, minor; } win_build_info_t;
typedef struct _ustring { size_t length; uint8_t *contents; const char *encoding; } unicode_string_t;

win_ver_t vmi_get_winver(vmi_instance_t);
win_ver_t vmi_get_winver_manual(vmi_instance_t, addr_t);
const char *vmi_get_winver_str(vmi_instance_t);
uint16_t vmi_get_win_buildnumber(vmi_instance_t);
bool vmi_get_windows_build_info(vmi_instance_t, win_build_info_t *);
unicode_string_t *vmi_read_unicode_str(vmi_instance_t, const access_context_t *);
unicode_string_t *vmi_read_unicode_str_pm(vmi_instance_t, const access_context_t *, page_mode_t);
unicode_string_t *vmi_read_unicode_str_va(vmi_instance_t, addr_t, vmi_pid_t);
status_t vmi_convert_str_encoding(const unicode_string_t *, unicode_string_t *, const char *encoding);
void vmi_free_unicode_str(unicode_string_t *);
status_t vmi_translate_sym2v(vmi_instance_t, const access_context_t *, const char *, addr_t *);
const char *vmi_translate_v2sym(vmi_instance_t, const access_context_t *, addr_t);
const char *vmi_get_linux_sysmap(vmi_instance_t);
const char *vmi_get_freebsd_sysmap(vmi_instance_t);
const char *vmi_get_rekall_path(vmi_instance_t);
const char *vmi_get_os_profile_path(vmi_instance_t);

/* Nested paging, mappings and frames. */

status_t vmi_nested_pagetable_lookup(vmi_instance_t, addr_t, page_mode_t, addr_t, page_mode_t, addr_t, addr_t *, addr_t *);
status_t vmi_nested_pagetable_lookup_extended(vmi_instance_t, addr_t, page_mode_t, addr_t, page_mode_t, addr_t, page_info_t *);
const access_context_t *vmi_get_last_pagetable_lookup_fault(vmi_instance_t);
status_t vmi_request_page_fault(vmi_instance_t, unsigned long vcpu, uint64_t vaddr, uint32_t error_code);
status_t vmi_mmap_guest(vmi_instance_t, const access_context_t *, size_t pages, int protection, void **);
status_t vmi_mmap_guest_pa(vmi_instance_t, addr_t, size_t pages, int protection, void **);
status_t vmi_mmap_guest_pfns(vmi_instance_t, unsigned long *, size_t pages, int protection, void **);
addr_t vmi_get_next_available_gfn(vmi_instance_t);
status_t vmi_alloc_gfn(vmi_instance_t, uint64_t);
status_t vmi_free_gfn(vmi_instance_t, uint64_t);

/* Further state of vCPUs, and disks. */

typedef struct x86_mtrr_regs { uint64_t msr_pat_cr, msr_mtrr_cap; } mtrr_regs_t;
typedef struct xsave_area { char fpu_sse[512]; uint64_t xstate_bv, xcomp_bv; } xsave_area_t;

status_t vmi_get_vcpumtrr(vmi_instance_t, mtrr_regs_t *, unsigned long vcpu);
status_t vmi_get_xsave_info(vmi_instance_t, unsigned long vcpu, xsave_area_t *);
status_t vmi_get_tsc_info(vmi_instance_t, uint32_t *mode, uint64_t *nanoseconds, uint32_t *khz, uint32_t *incarnation);
char **vmi_get_disks(vmi_instance_t, unsigned int *count);
status_t vmi_read_disk(vmi_instance_t, const char *device, uint64_t offset, uint64_t count, void *);
status_t vmi_disk_is_bootable(vmi_instance_t, const char *device, bool *);

#ifdef __cplusplus
}
#endif

#endif
