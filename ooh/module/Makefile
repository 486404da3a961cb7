# Builds ooh.ko and epml/epml.ko for the running kernel, or for the one whose headers KERNEL names.
KERNEL ?= /lib/modules/$(shell uname -r)/build

.PHONY: modules install clean

modules clean:
	$(MAKE) -C $(KERNEL) M=$(CURDIR) $@

install: modules
	$(MAKE) -C $(KERNEL) M=$(CURDIR) modules_install
	depmod -a
