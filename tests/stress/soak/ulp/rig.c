// SPDX-License-Identifier: GPL-2.0
/* A rig's life: it is built, used from three contexts, and ended in one of three ways. */

#include "soak.h"

/* These leave the disturbances enough of an emulated CPU. */
#define TICK_US		30000
#define BURST		20
#define BURSTS_PER_IO	16

enum ending { BY_REMOVAL, BY_FORCE, BY_LAST_HANDLE };

/* In any context: operations that do not sleep. */
void rig_burst(struct rig *rig, struct rnd_state *random)
{
	static void (*const operations[])(struct rig *, struct rnd_state *) = {
		mad_hold, mad_hold, mr_hold, mr_ask, lease_find,
	};
	struct lane *lane = &rig->lanes[below(random, LANES)];
	bool open;

	guard(rcu)();
	/* Pairs with the release in lane_open(). */
	open = smp_load_acquire(&lane->open);
	for (int i = 0; i < BURST; i++) {
		u32 choice = below(random, ARRAY_SIZE(operations) + 1);

		if (choice < ARRAY_SIZE(operations))
			operations[choice](rig, random);
		else if (open)
			drop_in_hold(lane, random);
	}
	if (!below(random, BURSTS_PER_IO))
		mad_send(rig, random);
	if (!below(random, BURSTS_PER_IO) && open)
		mr_start_io(lane, random);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct ticker *ticker = container_of(timer, struct ticker, timer);

	rig_burst(ticker->rig, &ticker->random);
	lasting_unpark(ticker->rig);
	hrtimer_set_expires(timer, ktime_add_us(ktime_get(), below(&ticker->random, 2 * TICK_US)));
	return HRTIMER_RESTART;
}

static void start_load(struct rig *rig)
{
	for (int i = 0; i < ARRAY_SIZE(rig->tickers); i++) {
		/* Like a device's, the hard one would be a thread under PREEMPT_RT. */
		enum hrtimer_mode mode = i ? HRTIMER_MODE_REL : HRTIMER_MODE_REL_SOFT;
		struct ticker *ticker = &rig->tickers[i];

		ticker->rig = rig;
		soak_seed(&ticker->random);
		hrtimer_setup(&ticker->timer, tick, CLOCK_MONOTONIC, mode);
		hrtimer_start(&ticker->timer, us_to_ktime(TICK_US), mode);
	}
	for (int i = 0; i < LANES; i++)
		queue_work(soak_threads, &rig->lanes[i].thread);
}

static void stop_load(struct rig *rig)
{
	WRITE_ONCE(rig->stopping, true);
	for (int i = 0; i < LANES; i++)
		flush_work(&rig->lanes[i].thread);
	for (int i = 0; i < ARRAY_SIZE(rig->tickers); i++)
		hrtimer_cancel(&rig->tickers[i].timer);
}

static struct probe *probe_number(struct rig *rig, int number)
{
	struct lane *lane = &rig->lanes[number % LANES];

	return number < LANES ? &lane->probe : &lane->ios[number / LANES - 1].probe;
}

#define PROBES (LANES * (1 + IOS))
static_assert(PROBES * 2 * EDGE <= PAGE_SIZE);

static bool allocate_memory(struct rig *rig)
{
	rig->flats = (u8 *)__get_free_page(GFP_KERNEL);
	if (!rig->flats)
		return false;
	for (int i = 0; i < PROBES; i++) {
		struct probe *probe = probe_number(rig, i);

		probe->flat = rig->flats + i * 2 * EDGE;
		probe->memory = (u8 *)__get_free_pages(GFP_KERNEL, 1);
		if (!probe->memory)
			return false;
	}
	return true;
}

static void free_rig(struct rig *rig)
{
	for (int i = 0; i < PROBES; i++)
		free_pages((unsigned long)probe_number(rig, i)->memory, 1);
	free_page((unsigned long)rig->flats);
	kfree(rig);
}

static void domain_released(void *context)
{
	struct rig *rig = context;

	ib_dealloc_pd(rig->pd);
	complete(&rig->released);
}

/* After success, domain_released() will be called. */
static bool lend_pd(struct rig *rig)
{
	struct site *site = rig->site;

	guard(mutex)(&site->lock);
	if (site->gone || !ok(rig, address_of_self(site->ib_device, &rig->path)))
		return false;
	rig->pd = ib_alloc_pd(site->ib_device, 0);
	if (!made(rig, rig->pd))
		return false;
	rig->local_dma_lkey = rig->pd->local_dma_lkey;
	rig->domain = ibal_domain_lend(site->device, rig->pd);
	if (made(rig, rig->domain) &&
	    ok(rig, ibal_when_released(rig->domain, domain_released, rig)))
		return true;
	if (!IS_ERR(rig->domain))
		ibal_destroy(rig->domain);
	ibal_put(rig->domain);
	ib_dealloc_pd(rig->pd);
	return false;
}

/* Gives back all that the rig has, with its handles in a random order, and waits for the PD. */
static void let_go(struct rig *rig)
{
	void *handles[11 + 2 * LANES] = {
		rig->domain, rig->key, rig->address, rig->endpoint, rig->agent, rig->mrs,
		rig->reserve, rig->waiter, rig->fmrs, rig->cache, rig->owner,
	};
	int left = ARRAY_SIZE(handles);

	for (int i = 0; i < LANES; i++) {
		handles[left - 1 - i] = rig->lanes[i].fmr;
		handles[left - 1 - LANES - i] = rig->lanes[i].owner;
	}
	WRITE_ONCE(rig->doomed, true);
	mad_unpark(rig);
	mr_unpark(rig);
	lasting_unpark(rig);
	while (left) {
		u32 choice = below(&rig->site->random, left);

		ibal_put(handles[choice]);
		handles[choice] = handles[--left];
	}
	wait_for_completion(&rig->released);
	holds(!atomic_read(&rig->owed));
}

static void destroy_something(struct rig *rig)
{
	void *objects[] = {
		rig->domain, rig->key, rig->endpoint, rig->agent, rig->mrs, rig->reserve,
		rig->waiter, rig->fmrs, rig->cache, rig->owner, rig->lanes[0].fmr,
	};
	struct rnd_state *random = &rig->site->random;
	void *object = objects[below(random, ARRAY_SIZE(objects))];

	holds(!(below(random, 2) ? ibal_destroy(object) : ibal_destroy_async(object)));
	holds(!ibal_is_live(object));
	msleep(100);
	count(OBJECT_DESTROYED);
}

/* Keeps the load on until the ending is due, and tells the driver how much there has been. */
static void work_until(struct rig *rig, enum ending ending)
{
	struct site *site = rig->site;
	bool at_work = true;

	while (at_work) {
		int transfers = atomic_read(&rig->transfers);

		scoped_guard(mutex, &site->lock) {
			at_work = !site->gone && (ending == BY_REMOVAL || transfers < FULL_LOAD);
			site->at_work = at_work;
			if (!site->gone)
				atomic64_set(&soak_tally.load[site->link], at_work ? transfers : 0);
			if (!at_work && ending == BY_FORCE)
				WRITE_ONCE(rig->doomed, true);
		}
		msleep(50);
	}
}

static void work_and_end(struct rig *rig)
{
	static const enum ending endings[12] = {
		[1] = BY_FORCE, [3] = BY_LAST_HANDLE, [8] = BY_FORCE,
	};
	enum ending ending = endings[atomic_fetch_inc(&soak_tally.rigs) % ARRAY_SIZE(endings)];

	start_load(rig);
	work_until(rig, ending);
	if (site_is_going(rig->site)) {
		while (!completion_done(&rig->released))
			msleep(50);
	} else if (ending == BY_FORCE) {
		destroy_something(rig);
		holds(!ibal_destroy(rig->domain));
	} else {
		count(HANDLES_DROPPED);
	}
	stop_load(rig);
}

void rig_live(struct site *site)
{
	struct rig *rig = kzalloc_obj(*rig);

	if (!holds(rig))
		return;
	rig->site = site;
	init_completion(&rig->released);
	for (struct lane *lane = rig->lanes; lane < rig->lanes + LANES; lane++) {
		lane->rig = rig;
		soak_seed(&lane->random);
		INIT_WORK(&lane->thread, lane_run);
		for (int i = 0; i < IOS; i++)
			lane->ios[i].lane = lane;
	}
	if (holds(allocate_memory(rig)) && lend_pd(rig)) {
		if (mad_set_up(rig) && mr_set_up(rig) && lasting_set_up(rig))
			work_and_end(rig);
		let_go(rig);
	}
	free_rig(rig);
}
