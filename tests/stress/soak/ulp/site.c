// SPDX-License-Identifier: GPL-2.0
/* The module and its client: a thread for each link, which runs fixture after fixture. */

#include "soak.h"

struct workqueue_struct *soak_threads;
/* One for all links, so that its elements move between their keys. */
struct ibal_mad_pool *soak_mads;

static struct ibal_client *client;
static DECLARE_COMPLETION(client_ready);
static bool unloading;
/* ibal never overlaps the add and remove of one link. */
static struct site *sites[LINKS];

bool site_is_going(const struct site *site)
{
	return READ_ONCE(site->gone) || READ_ONCE(unloading);
}

/* The core fills the GID table some time after the device arrives. */
static bool lacks_address(struct site *site)
{
	const struct ib_gid_attr *entry;

	guard(mutex)(&site->lock);
	if (site->gone)
		return false;
	entry = own_gid(site->ib_device, IPV6_ADDR_UNICAST);
	if (!IS_ERR(entry))
		rdma_put_gid_attr(entry);
	return IS_ERR(entry);
}

static void site_run(struct work_struct *thread)
{
	struct site *site = container_of(thread, struct site, thread);

	wait_for_completion(&client_ready);
	while (lacks_address(site))
		msleep(20);
	while (!READ_ONCE(site->gone)) {
		fix_live(site);
		msleep(20);
	}
	wait_for_completion(&site->removed);
	ibal_put(site->device);
	kfree(site);
}

static int link_of(struct ib_device *ib_device)
{
	const char *name = dev_name(&ib_device->dev);
	unsigned int link;

	/* The ULP gives the device kernel addresses as they are. */
	if (!strstarts(name, LINK_PREFIX) || !ib_uses_virt_dma(ib_device) ||
	    kstrtouint(name + strlen(LINK_PREFIX), 10, &link) || link >= LINKS)
		return -1;
	return link;
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	int link = link_of(ib_device);
	struct site *site;

	if (link < 0)
		return;
	site = kzalloc_obj(*site);
	if (!holds(site))
		return;
	site->link = link;
	site->device = ibal_get(device);
	site->ib_device = ib_device;
	mutex_init(&site->lock);
	init_completion(&site->removed);
	soak_seed(&site->random);
	INIT_WORK(&site->thread, site_run);
	sites[link] = site;
	queue_work(soak_threads, &site->thread);
}

static void on_remove(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	int link = link_of(ib_device);
	struct site *site = link < 0 ? NULL : xchg(&sites[link], NULL);

	if (!site)
		return;
	mutex_lock(&site->lock);
	if (!READ_ONCE(unloading) && site->at_work &&
	    atomic64_read(&soak_tally.load[link]) >= FULL_LOAD &&
	    time_before(jiffies, READ_ONCE(site->last_transfer) + HZ))
		count(LOADED_UNPLUG);
	atomic64_set(&soak_tally.load[link], 0);
	WRITE_ONCE(site->gone, true);
	mutex_unlock(&site->lock);
	complete(&site->removed);
}

static void soak_exit(void)
{
	WRITE_ONCE(unloading, true);
	ibal_client_close(client);
	destroy_workqueue(soak_threads);
	ibal_put(soak_mads);
}
module_exit(soak_exit);

static int __init soak_init(void)
{
	struct ibal_client_attr attr = { .name = "soak", .add = on_add, .remove = on_remove };
	struct ibal_mad_pool_attr mads = { .min = 8, .max = 48, .grow = 4 };

	soak_threads = alloc_workqueue("ibal_soak", WQ_UNBOUND, 0);
	if (!soak_threads)
		return -ENOMEM;
	client = ibal_client_open(&attr);
	soak_mads = IS_ERR(client) ? ERR_CAST(client) : ibal_mad_pool_create(client, &mads);
	complete_all(&client_ready);
	if (IS_ERR(soak_mads))
		soak_exit();
	return PTR_ERR_OR_ZERO(soak_mads);
}
module_init(soak_init);

MODULE_DESCRIPTION("The ULP of ibal's soak");
MODULE_LICENSE("GPL");
