/* exoscope behind the interface of LibVMI 0.15, for Linux guests. docs/libvmi.md says what each
 * function does here. Any pointer may be null and any instance destroyed: the call then fails. */
#ifndef LIBVMI_H
#define LIBVMI_H

/* Programs count on getting these. */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <libvmi/registers.h>

#ifdef __cplusplus
#define NOEXCEPT noexcept
extern "C" {
#else
#define NOEXCEPT
#endif

/* For a program that is built against both libraries. */
#define VMI_EXOSCOPE 1

typedef struct vmi_instance *vmi_instance_t;
typedef uint64_t addr_t;
typedef int32_t vmi_pid_t;
typedef enum status { VMI_SUCCESS, VMI_FAILURE } status_t;

#define VMI_GET_BIT(value, bit) (((uint64_t)(value) >> (bit) & 1) != 0)
#define VMI_BIT_MASK(low, high) ((~0ULL >> (63 - (high))) & (~0ULL << (low)))

/* Why this thread's last call that failed did so. It lasts until the next one fails. */
const char *vmi_exoscope_last_error(void);

/* ---- Opening and closing ---- */

/* `domain` is a string, a pointer to a uint64_t, or a string. A name may be any target of exoscope's. */
#define VMI_INIT_DOMAINNAME 0x01u
#define VMI_INIT_DOMAINID 0x02u
#define VMI_INIT_DOMAINUUID 0x08u
#define VMI_INIT_EVENTS 0x04u
#define VMI_INIT_DOMAINWATCH 0x10u
#define VMI_INIT_V2SYM 0x20u
/* Allows changes to the guest, as EXOSCOPE_ALLOW_WRITES=1 in the environment does. */
#define VMI_INIT_EXOSCOPE_WRITES 0x80000000u
#define VMI_PM_INITFLAG_TRANSITION_PAGES 0x01u
#define VMI_INVALID_DOMID (~0ULL)

typedef enum vmi_mode { VMI_XEN, VMI_KVM, VMI_FILE, VMI_BAREFLANK } vmi_mode_t;
typedef enum os { VMI_OS_UNKNOWN, VMI_OS_LINUX, VMI_OS_WINDOWS, VMI_OS_FREEBSD, VMI_OS_OSX } os_t;
typedef enum arch { VMI_ARCH_UNKNOWN, VMI_ARCH_X86, VMI_ARCH_X86_64, VMI_ARCH_ARM32, VMI_ARCH_ARM64 } vmi_arch_t;
typedef enum firmware { VMI_FIRMWARE_UNKNOWN, VMI_FIRMWARE_LEGACY, VMI_FIRMWARE_UEFI } firmware_t;

/* No configuration is needed. Only a JSON path is read, and only for a kernel that needs a profile. */
typedef enum vmi_config {
    VMI_CONFIG_GLOBAL_FILE_ENTRY, VMI_CONFIG_STRING, VMI_CONFIG_GHASHTABLE, VMI_CONFIG_JSON_PATH, VMI_CONFIG_FILE_PATH
} vmi_config_t;

typedef enum vmi_init_error {
    VMI_INIT_ERROR_NONE, VMI_INIT_ERROR_DRIVER_NOT_DETECTED, VMI_INIT_ERROR_DRIVER, VMI_INIT_ERROR_VM_NOT_FOUND,
    VMI_INIT_ERROR_PAGING, VMI_INIT_ERROR_OS, VMI_INIT_ERROR_EVENTS, VMI_INIT_ERROR_NO_CONFIG, VMI_INIT_ERROR_NO_CONFIG_ENTRY
} vmi_init_error_t;

/* These are accepted and not used. */
typedef enum { VMI_INIT_DATA_XEN_EVTCHN, VMI_INIT_DATA_MEMMAP, VMI_INIT_DATA_KVMI_SOCKET } vmi_init_data_type_t;
typedef struct { uint64_t type; void *data; } vmi_init_data_entry_t;
typedef struct { uint64_t count; vmi_init_data_entry_t entry[]; } vmi_init_data_t;
typedef struct { uint64_t count, range[][2]; } memory_map_t;

typedef uint32_t page_mode_t;
enum {
    VMI_PM_NONE, VMI_PM_UNKNOWN, VMI_PM_LEGACY, VMI_PM_PAE, VMI_PM_IA32E, VMI_PM_AARCH32, VMI_PM_AARCH64,
    VMI_PM_EPT_4L, VMI_PM_EPT_5L
};

status_t vmi_init(vmi_instance_t *, vmi_mode_t, const void *domain, uint64_t flags, vmi_init_data_t *, vmi_init_error_t *);
status_t vmi_init_complete(vmi_instance_t *, const void *domain, uint64_t flags, vmi_init_data_t *, vmi_config_t, void *config,
                           vmi_init_error_t *);
page_mode_t vmi_init_paging(vmi_instance_t, uint64_t flags);
os_t vmi_init_os(vmi_instance_t, vmi_config_t, void *config, vmi_init_error_t *);
/* Of the instance, or else of the domain. */
status_t vmi_get_access_mode(vmi_instance_t, const void *domain, uint64_t flags, vmi_init_data_t *, vmi_mode_t *);
/* Also ends its pauses, and removes its breakpoints. */
status_t vmi_destroy(vmi_instance_t);

/* ---- The guest ---- */

typedef struct domain_status {
    unsigned dying : 1, shutdown : 1, paused : 1, blocked : 1, running : 1, debugged : 1;
} domain_status_t;

/* The caller frees it. */
char *vmi_get_name(vmi_instance_t);
uint64_t vmi_get_vmid(vmi_instance_t);
os_t vmi_get_ostype(vmi_instance_t);
page_mode_t vmi_get_page_mode(vmi_instance_t, unsigned long vcpu);
uint8_t vmi_get_address_width(vmi_instance_t);
uint64_t vmi_get_memsize(vmi_instance_t);
addr_t vmi_get_max_physical_address(vmi_instance_t);
unsigned int vmi_get_num_vcpus(vmi_instance_t);
status_t vmi_get_domain_status(vmi_instance_t, domain_status_t *);
vmi_arch_t vmi_get_library_arch(void);

/* Pauses are counted, and end when the program does. */
status_t vmi_pause_vm(vmi_instance_t);
status_t vmi_resume_vm(vmi_instance_t);

status_t vmi_get_vcpureg(vmi_instance_t, uint64_t *value, reg_t, unsigned long vcpu);
/* What the source does not give is zero. */
status_t vmi_get_vcpuregs(vmi_instance_t, registers_t *, unsigned long vcpu);
status_t vmi_set_vcpureg(vmi_instance_t, uint64_t value, reg_t, unsigned long vcpu);
status_t vmi_set_vcpuregs(vmi_instance_t, registers_t *, unsigned long vcpu);

/* ---- Places ---- */

typedef uint32_t translation_mechanism_t;
enum { VMI_TM_NONE, VMI_TM_PROCESS_DTB, VMI_TM_PROCESS_PT = VMI_TM_PROCESS_DTB, VMI_TM_PROCESS_PID, VMI_TM_KERNEL_SYMBOL };

typedef struct {
    uint32_t version, _pad;
    union { page_mode_t pm, page_mode; };
    union { page_mode_t npm, nested_page_mode; };
    union { addr_t npt, nested_page_table; };
    union { translation_mechanism_t tm, translate_mechanism; };
    uint32_t _pad2;
    union {
        struct {
            addr_t addr;
            union { addr_t pt, page_table, dtb; vmi_pid_t pid; };
        };
        const char *ksym;
    };
} access_context_t;

#define ACCESS_CONTEXT_VERSION 1u
#define ACCESS_CONTEXT(name, ...) access_context_t name = {.version = ACCESS_CONTEXT_VERSION, __VA_ARGS__}

typedef enum page_size {
    VMI_PS_UNKNOWN = 0, VMI_PS_1KB = 1 << 10, VMI_PS_4KB = 4 << 10, VMI_PS_16KB = 16 << 10, VMI_PS_64KB = 64 << 10,
    VMI_PS_1MB = 1 << 20, VMI_PS_2MB = 2 << 20, VMI_PS_4MB = 4 << 20, VMI_PS_16MB = 16 << 20, VMI_PS_32MB = 32 << 20,
    VMI_PS_512MB = 512 << 20, VMI_PS_1GB = 1 << 30
} page_size_t;

#define VMI_ENTRY_(level) level##_location, level##_value
typedef struct page_info {
    addr_t vaddr, paddr, naddr;
    page_size_t size, nsize;
    addr_t pt;
    page_mode_t pm;
    addr_t npt;
    page_mode_t npm;
    union {
        struct { addr_t pte_value_prev, VMI_ENTRY_(pte), VMI_ENTRY_(pgd); } x86_legacy;
        struct { addr_t pte_value_prev, VMI_ENTRY_(pte), VMI_ENTRY_(pgd), VMI_ENTRY_(pdpe); } x86_pae;
        struct { addr_t pte_value_prev, VMI_ENTRY_(pte), VMI_ENTRY_(pgd), VMI_ENTRY_(pdpte), VMI_ENTRY_(pml4e); } x86_ia32e;
        struct { uint32_t VMI_ENTRY_(fld), VMI_ENTRY_(sld); } arm_aarch32;
        struct { uint64_t VMI_ENTRY_(zld), VMI_ENTRY_(fld), VMI_ENTRY_(sld), VMI_ENTRY_(tld); } arm_aarch64;
    };
} page_info_t;

/* The pid 0 means the kernel. */
status_t vmi_translate_kv2p(vmi_instance_t, addr_t vaddr, addr_t *paddr);
status_t vmi_translate_uv2p(vmi_instance_t, addr_t vaddr, vmi_pid_t, addr_t *paddr);
status_t vmi_pagetable_lookup(vmi_instance_t, addr_t table, addr_t vaddr, addr_t *paddr);
status_t vmi_pagetable_lookup_extended(vmi_instance_t, addr_t table, addr_t vaddr, page_info_t *);
status_t vmi_pid_to_dtb(vmi_instance_t, vmi_pid_t, addr_t *table);
status_t vmi_dtb_to_pid(vmi_instance_t, addr_t table, vmi_pid_t *);
status_t vmi_translate_ksym2v(vmi_instance_t, const char *symbol, addr_t *vaddr);
/* The symbol that starts there. The instance owns the name. */
const char *vmi_translate_v2ksym(vmi_instance_t, const access_context_t *, addr_t vaddr);
/* linux_tasks, linux_mm, linux_pid, linux_name, linux_pgd, linux_kaslr, linux_init_task or kpgd. */
status_t vmi_get_offset(vmi_instance_t, const char *name, addr_t *);
status_t vmi_get_kernel_struct_offset(vmi_instance_t, const char *structure, const char *member, addr_t *);

/* ---- Reads and writes ----
 *
 * Each has four forms, as in vmi_read_32, vmi_read_32_ksym, vmi_read_32_va and vmi_read_32_pa. `done`
 * may be null, and is also set when only some bytes were reached. The caller frees a string. */

#define VMI_ACCESS_(verb, form, ...)                                                    \
    status_t vmi_##verb##form(vmi_instance_t, __VA_ARGS__, size_t count, void *, size_t *done); \
    status_t vmi_##verb##_8##form(vmi_instance_t, __VA_ARGS__, uint8_t *);              \
    status_t vmi_##verb##_16##form(vmi_instance_t, __VA_ARGS__, uint16_t *);            \
    status_t vmi_##verb##_32##form(vmi_instance_t, __VA_ARGS__, uint32_t *);            \
    status_t vmi_##verb##_64##form(vmi_instance_t, __VA_ARGS__, uint64_t *);            \
    status_t vmi_##verb##_addr##form(vmi_instance_t, __VA_ARGS__, addr_t *)
#define VMI_FORM_(form, ...)              \
    VMI_ACCESS_(read, form, __VA_ARGS__);  \
    VMI_ACCESS_(write, form, __VA_ARGS__); \
    char *vmi_read_str##form(vmi_instance_t, __VA_ARGS__)

VMI_FORM_(, const access_context_t *);
VMI_FORM_(_ksym, const char *symbol);
VMI_FORM_(_va, addr_t vaddr, vmi_pid_t);
VMI_FORM_(_pa, addr_t paddr);

uint16_t *vmi_read_wstr(vmi_instance_t, const access_context_t *);
uint16_t *vmi_read_wstr_va(vmi_instance_t, addr_t vaddr, vmi_pid_t);
uint16_t *vmi_read_wstr_pa(vmi_instance_t, addr_t paddr);

void vmi_print_hex(const unsigned char *, unsigned long count);
void vmi_print_hex_ksym(vmi_instance_t, const char *symbol, size_t count);
void vmi_print_hex_va(vmi_instance_t, addr_t vaddr, vmi_pid_t, size_t count);
void vmi_print_hex_pa(vmi_instance_t, addr_t paddr, size_t count);

/* ---- Caches: every read is fresh, so these do nothing ---- */

void vmi_v2pcache_flush(vmi_instance_t, addr_t table);
void vmi_v2pcache_add(vmi_instance_t, addr_t vaddr, addr_t table, addr_t paddr);
void vmi_v2pcache_nested_flush(vmi_instance_t, addr_t table, addr_t nested_table);
void vmi_v2pcache_nested_add(vmi_instance_t, addr_t vaddr, addr_t table, addr_t nested_table, addr_t paddr);
void vmi_symcache_flush(vmi_instance_t);
void vmi_symcache_add(vmi_instance_t, addr_t base, vmi_pid_t, char *symbol, addr_t vaddr);
void vmi_rvacache_flush(vmi_instance_t);
void vmi_rvacache_add(vmi_instance_t, addr_t base, vmi_pid_t, addr_t offset, char *symbol);
void vmi_pidcache_flush(vmi_instance_t);
void vmi_pidcache_add(vmi_instance_t, vmi_pid_t, addr_t table);
void vmi_pagecache_flush(vmi_instance_t);

#ifdef __cplusplus
}
#endif

#include <libvmi/unsupported.h>

#endif
