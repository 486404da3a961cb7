/* Views of memory are not supported: each of these links, and fails. */
#ifndef LIBVMI_SLAT_H
#define LIBVMI_SLAT_H

#include <libvmi/libvmi.h>

#ifdef __cplusplus
extern "C" {
#endif

status_t vmi_slat_state(vmi_instance_t, bool *is_on);
status_t vmi_slat_get_domain_state(vmi_instance_t, bool *is_on);
status_t vmi_slat_control(vmi_instance_t, bool is_on);
status_t vmi_slat_set_domain_state(vmi_instance_t, bool is_on);
status_t vmi_slat_create(vmi_instance_t, uint16_t *view);
status_t vmi_slat_destroy(vmi_instance_t, uint16_t view);
status_t vmi_slat_switch(vmi_instance_t, uint16_t view);
status_t vmi_slat_change_gfn(vmi_instance_t, uint16_t view, addr_t from, addr_t to);

#ifdef __cplusplus
}
#endif

#endif
