# shellcheck shell=dash
# Read by process 1 of a study's guest: gives it a network, an ssh server and a server's processes.
for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover \
    net_failover virtio_net xen-netfront; do
    insmod "/modules/$module.ko" 2>/dev/null
done
mkdir -p /etc /run/sshd /dev/shm
chmod 1777 /tmp
printf '%s\n' root:x:0:0::/:/usr/bin/sh sshd:x:100:65534::/:/bin/false \
    nobody:x:65534:65534::/:/bin/false >/etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >/etc/group
ip link set lo up
until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
ip address add 10.0.2.15/24 dev eth0
/usr/sbin/sshd -f /dev/null -h /keys/host -o AuthorizedKeysFile=/keys/user.pub -o StrictModes=no \
    -o PasswordAuthentication=no -o PerSourcePenalties=no
workload idle 150 server >/dev/null
