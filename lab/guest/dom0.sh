# shellcheck shell=dash
# Read by process 1 of the lab's dom0: starts what `xl` needs.
export PATH="$PATH:/usr/lib/xen/bin"
hostname dom0
mkdir -p /dev/pts /etc/xen /run/xen /run/xenstored /var/lib/xen /var/lib/xenstored /var/lock \
    /var/log/xen
ln -s /run /var/run
touch /etc/xen/xl.conf
printf '%s\n' root:x:0:0::/:/bin/sh nobody:x:65534:65534::/:/bin/sh >/etc/passwd
mount -t devpts devpts /dev/pts
# Room for a saved guest.
mount -t tmpfs -o size=600m tmpfs /tmp
while read -r module; do
    insmod "/modules/$module.ko"
done </modules.order
mount -t xenfs xenfs /proc/xen
xenstored --pid-file /run/xenstored.pid
xen-init-dom0
xenconsoled
[ ! -f /ports.count ] || ports "$(cat /ports.count)"
