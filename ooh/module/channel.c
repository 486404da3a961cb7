// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The server's end of a vchan, whose client is the service in dom0. It lives in the kernel so that no
 * process sees the frames of another. After any trouble the rings are offered afresh, so no stream
 * has to find its place again.
 */
#include "ooh.h"

#include <asm/xen/hypercall.h>
#include <linux/interrupt.h>
#include <xen/events.h>
#include <xen/grant_table.h>
#include <xen/page.h>
#include <xen/xenbus.h>

#define FOLDER "data/exoscope-ooh"
#define SERVICE_DOMAIN 0
#define PATIENCE (10 * HZ)

/* Answers have pages of their own. A ring of order 10 lies at byte 1024 of the first page. */
#define ANSWER_ORDER 16
#define ANSWER_PAGES (1 << (ANSWER_ORDER - PAGE_SHIFT))
#define REQUEST_ORDER 10
#define REQUEST_OFFSET 1024

enum { CLIENT_GONE, CLIENT_THERE, CLIENT_AWAITED };
enum { WHEN_WRITTEN = 1, WHEN_READ = 2 };

/* `struct vchan_interface` of Xen's `io/libxenvchan.h`. */
struct vchan_page {
	struct {
		u32 consumed, produced;
	} answers, requests;
	u16 answer_order, request_order;
	u8 client_state, is_server_there;
	/* When the server and the client want a signal. */
	u8 wake_server, wake_client;
	u32 grants[];
};

static struct {
	struct vchan_page *shared;
	/* The first is `shared`. */
	struct page *pages[1 + ANSWER_PAGES];
	int grants[1 + ANSWER_PAGES];
	int granted, irq;
} offer;

static DEFINE_MUTEX(channel_mutex);
static DECLARE_WAIT_QUEUE_HEAD(channel_queue);
static bool is_offer_stale;

static void renew_offer(struct work_struct *work);
static DECLARE_DELAYED_WORK(renewal, renew_offer);

void ooh_channel_lock(void)
{
	mutex_lock(&channel_mutex);
}

void ooh_channel_unlock(void)
{
	mutex_unlock(&channel_mutex);
}

void ooh_channel_abandon(void)
{
	WRITE_ONCE(is_offer_stale, true);
	wake_up(&channel_queue);
	schedule_delayed_work(&renewal, 0);
}

static bool is_connected(void)
{
	return !READ_ONCE(is_offer_stale) && offer.irq > 0 &&
	       READ_ONCE(offer.shared->client_state) == CLIENT_THERE;
}

/* dom0's kernel marks the client as gone however the service ends. */
static irqreturn_t on_signal(int irq, void *shared)
{
	if (READ_ONCE(((struct vchan_page *)shared)->client_state) == CLIENT_GONE)
		ooh_channel_abandon();
	wake_up(&channel_queue);
	return IRQ_HANDLED;
}

static void withdraw_offer(void)
{
	xenbus_rm(XBT_NIL, FOLDER, "");
	if (offer.irq > 0) {
		WRITE_ONCE(offer.shared->is_server_there, 0);
		notify_remote_via_irq(offer.irq);
		unbind_from_irqhandler(offer.irq, offer.shared);
	}
	/* Each page is freed once dom0 has let go of it. */
	while (offer.granted--)
		gnttab_end_foreign_access(offer.grants[offer.granted], offer.pages[offer.granted]);
	memset(&offer, 0, sizeof(offer));
}

static int grant_pages(void)
{
	while (offer.granted <= ANSWER_PAGES) {
		struct page *page = alloc_page(GFP_KERNEL | __GFP_ZERO);
		int grant;

		if (!page)
			return -ENOMEM;
		grant = gnttab_grant_foreign_access(SERVICE_DOMAIN, xen_page_to_gfn(page), 0);
		if (grant < 0) {
			__free_page(page);
			return grant;
		}
		offer.pages[offer.granted] = page;
		offer.grants[offer.granted++] = grant;
	}
	return 0;
}

static int make_offer(void)
{
	struct evtchn_alloc_unbound port = { .dom = DOMID_SELF, .remote_dom = SERVICE_DOMAIN };
	int error = grant_pages();

	if (error)
		return error;
	offer.shared = page_address(offer.pages[0]);
	offer.shared->answer_order = ANSWER_ORDER;
	offer.shared->request_order = REQUEST_ORDER;
	offer.shared->client_state = CLIENT_AWAITED;
	offer.shared->is_server_there = 1;
	for (int page = 0; page < ANSWER_PAGES; page++)
		offer.shared->grants[page] = offer.grants[1 + page];
	error = HYPERVISOR_event_channel_op(EVTCHNOP_alloc_unbound, &port);
	if (error)
		return error;
	offer.irq = bind_evtchn_to_irqhandler(port.port, on_signal, 0, KBUILD_MODNAME, offer.shared);
	if (offer.irq < 0)
		return offer.irq;
	return xenbus_printf(XBT_NIL, FOLDER, "event-channel", "%u", port.port) ?:
	       xenbus_printf(XBT_NIL, FOLDER, "ring-ref", "%d", offer.grants[0]);
}

static void renew_offer(struct work_struct *work)
{
	int error = 0;

	ooh_channel_lock();
	if (READ_ONCE(is_offer_stale)) {
		withdraw_offer();
		WRITE_ONCE(is_offer_stale, false);
		error = make_offer();
	}
	if (error) {
		pr_warn_ratelimited("cannot offer a channel to dom0: error %d\n", error);
		WRITE_ONCE(is_offer_stale, true);
		schedule_delayed_work(&renewal, PATIENCE);
	}
	ooh_channel_unlock();
}

static void signal_if_asked(u8 reason)
{
	virt_mb();
	if (__atomic_fetch_and(&offer.shared->wake_client, ~reason, __ATOMIC_SEQ_CST) & reason)
		notify_remote_via_irq(offer.irq);
}

int ooh_channel_send(const void *bytes, size_t size)
{
	const u32 ring_size = 1 << REQUEST_ORDER;
	u32 produced;

	if (!is_connected())
		return -ENOTCONN;
	produced = offer.shared->requests.produced;
	if (produced - READ_ONCE(offer.shared->requests.consumed) > ring_size - size) {
		ooh_channel_abandon();
		return -ENOBUFS;
	}
	for (const u8 *byte = bytes; size--; byte++)
		((u8 *)offer.shared)[REQUEST_OFFSET + produced++ % ring_size] = *byte;
	virt_store_release(&offer.shared->requests.produced, produced);
	signal_if_asked(WHEN_WRITTEN);
	return 0;
}

static u32 bytes_ready(void)
{
	return virt_load_acquire(&offer.shared->answers.produced) - offer.shared->answers.consumed;
}

static bool has_news(void)
{
	if (bytes_ready())
		return true;
	__atomic_fetch_or(&offer.shared->wake_server, WHEN_WRITTEN, __ATOMIC_SEQ_CST);
	return bytes_ready() || !is_connected();
}

/* A signal cannot end the wait, or any user could cost all others their account. */
int ooh_channel_receive(void *bytes, size_t size)
{
	while (size) {
		u32 consumed = offer.shared->answers.consumed, part;
		struct page *page = offer.pages[1 + (consumed >> PAGE_SHIFT) % ANSWER_PAGES];

		if (!wait_event_timeout(channel_queue, has_news(), PATIENCE) || !is_connected()) {
			ooh_channel_abandon();
			return -ENOTCONN;
		}
		part = min_t(size_t, size, PAGE_SIZE - offset_in_page(consumed));
		part = min(part, bytes_ready());
		memcpy(bytes, page_address(page) + offset_in_page(consumed), part);
		virt_store_release(&offer.shared->answers.consumed, consumed + part);
		signal_if_asked(WHEN_READ);
		bytes += part;
		size -= part;
	}
	return 0;
}

/* A watch fires when it is set, and again after a restore or a migration, which ends all grants. */
static void on_arrival(struct xenbus_watch *watch, const char *path, const char *token)
{
	ooh_channel_abandon();
}

static struct xenbus_watch arrival = { .node = "domid", .callback = on_arrival };

int ooh_channel_init(void)
{
	return register_xenbus_watch(&arrival);
}

void ooh_channel_exit(void)
{
	unregister_xenbus_watch(&arrival);
	cancel_delayed_work_sync(&renewal);
	/* A last signal may ask for a renewal, which must find nothing to do. */
	ooh_channel_lock();
	withdraw_offer();
	WRITE_ONCE(is_offer_stale, false);
	ooh_channel_unlock();
	cancel_delayed_work_sync(&renewal);
}
