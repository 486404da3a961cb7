CARGO ?= cargo
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)

OOH_PACKAGES := g++ patch pkg-config libcap-dev libnet1-dev libnl-3-dev libprotobuf-c-dev libprotobuf-dev \
	protobuf-c-compiler protobuf-compiler uuid-dev libtkrzw-dev liblz4-dev liblzma-dev libzstd-dev zlib1g-dev
XEN_PACKAGES := flex bison python3

.PHONY: build deb demo demo-xen ooh epml ooh-build ooh-install libvmi libvmi-install study test test-slow fuzz arm64 bench bpbench lint setup kernels python

build:
	$(CARGO) build --release --locked

deb:
	@lab/setup.sh --only dpkg-dev binutils gcc libc6-dev
	$(CARGO) build --release --locked --package exoscope-cli
	packaging/build-deb.sh $(TARGET_DIR)/release/exoscope $(TARGET_DIR)

demo-xen: HYPERVISOR = xen
demo demo-xen: setup
	$(CARGO) build --release --locked --bin exoscope --example demo
	$(TARGET_DIR)/release/examples/demo $(TARGET_DIR)/release/exoscope $(HYPERVISOR)

ooh:
	@lab/setup.sh $(OOH_PACKAGES)
	$(CARGO) build --release --locked --package exoscope-ooh-tools --lib --bins --example compare
	$(TARGET_DIR)/release/examples/compare $(TARGET_DIR)/release/exoscope-ooh

epml:
	@lab/setup.sh $(OOH_PACKAGES) $(XEN_PACKAGES)
	$(CARGO) build --release --locked --package exoscope-ooh-tools --lib --bins --example compare
	$(if $(ONLY),,$(CARGO) test --release --locked --package exoscope-ooh-tools --test guests -- --ignored --nocapture epml::suite)
	$(TARGET_DIR)/release/examples/compare $(TARGET_DIR)/release/exoscope-ooh epml

ooh-build:
	$(CARGO) build --release --locked --package exoscope-ooh-tools

# It builds nothing, so that root needs no Cargo.
ooh-install:
	ooh/install.sh $(TARGET_DIR)/release

libvmi:
	$(CARGO) build --release --locked --package exoscope-c

libvmi-install:
	bindings/c/install.sh $(TARGET_DIR)/release

study: ON ?= qemu
OUT ?= $(TARGET_DIR)/study/$(ON)
study: setup
	$(CARGO) build --release --locked --bin exoscope --example study
	$(TARGET_DIR)/release/examples/study $(TARGET_DIR)/release/exoscope $(ON) $(OUT) $(OPTIONS)

test: kernels python
	$(CARGO) test --workspace --locked

test-slow: kernels python
	@lab/setup.sh git mmdebstrap uidmap fakeroot bzip2 lz4 g++ systemd-container dpkg-dev \
		$(XEN_PACKAGES) bc libelf-dev libssl-dev
	$(CARGO) test --workspace --locked -- --ignored

fuzz:
	@lab/setup.sh --only g++ dwarves
	fuzz/run.sh $(ONLY)

# For an arm64 host, from an x86-64 one. On the host itself, `make build` will do.
arm64:
	@lab/setup.sh --only gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	rustup target add aarch64-unknown-linux-gnu
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
		$(CARGO) build --release --locked --package exoscope-cli --target aarch64-unknown-linux-gnu

bench:
	@lab/setup.sh iproute2 strace time python3-venv pkg-config g++
	$(CARGO) build --release --locked --package exoscope-cli --example stages
	$(CARGO) bench --locked --package exoscope-cli --bench reach -- $(ONLY)

bpbench:
	@$(if $(TARGET),,lab/setup.sh gdb g++)
	$(CARGO) build --release --locked --package exoscope-cli --example hold --example bpbench
	$(TARGET_DIR)/release/examples/bpbench $(ONLY)

lint:
	@lab/setup.sh shellcheck g++ python3-venv
	$(CARGO) fmt --check
	$(CARGO) clippy --workspace --all-targets --features exoscope-fuzz/engine --locked -- --deny warnings
	shellcheck .ci/run fuzz/run.sh lab/*.sh packaging/*.sh packaging/debian/p* lab/guest/init lab/guest/*.sh lab/guest/ooh/*.sh ooh/*.sh crates/overhead/workloads/*.sh \
		bindings/*/*.sh
	gcc -fsyntax-only -Wall -Wextra -Werror lab/guest/*.c
	gcc -fsyntax-only -Wall -Wextra -Werror -Ibindings/c/include bindings/c/*/*.c
	tools=$$(bindings/python/environment.sh)/bin && cd bindings/python && \
		$$tools/ruff format --check && $$tools/ruff check && $$tools/mypy

setup:
	@lab/setup.sh

kernels:
	@lab/setup.sh tmux qemu-utils libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients $(OOH_PACKAGES) \
		qemu-system-arm gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-i686-linux-gnu libc6-dev-i386-cross
	@$(CARGO) run --quiet --locked --example fetch

# The tests install the package themselves. Building it first keeps that from starving their guests.
python:
	@lab/setup.sh python3-venv
	@bindings/python/environment.sh dev >/dev/null
