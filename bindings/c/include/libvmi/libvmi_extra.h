/* What deals in the types of GLib and json-c is not supported: each of these links, and fails. */
#ifndef LIBVMI_EXTRA_H
#define LIBVMI_EXTRA_H

#include <libvmi/libvmi.h>

#ifdef LIBVMI_EXTRA_GLIB
#include <glib.h>
#endif
#ifdef LIBVMI_EXTRA_JSON
#include <json-c/json.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifdef LIBVMI_EXTRA_GLIB
GSList *vmi_get_va_pages(vmi_instance_t, addr_t table);
GSList *vmi_get_nested_va_pages(vmi_instance_t, addr_t nested_table, page_mode_t, addr_t table, page_mode_t);
#endif

#ifdef LIBVMI_EXTRA_JSON
os_t vmi_init_profile(vmi_instance_t, vmi_config_t, void *config);
json_object *vmi_get_kernel_json(vmi_instance_t);
status_t vmi_get_symbol_addr_from_json(vmi_instance_t, json_object *, const char *symbol, addr_t *);
status_t vmi_get_struct_size_from_json(vmi_instance_t, json_object *, const char *structure, size_t *);
status_t vmi_get_struct_member_offset_from_json(vmi_instance_t, json_object *, const char *structure, const char *member, addr_t *);
status_t vmi_get_bitfield_offset_and_size_from_json(vmi_instance_t, json_object *, const char *structure, const char *member,
                                                    addr_t *, size_t *first_bit, size_t *end_bit);
status_t vmi_get_struct_field_type_name_from_json(vmi_instance_t, json_object *, const char *structure, const char *member,
                                                  const char **);
#endif

#ifdef __cplusplus
}
#endif

#endif
