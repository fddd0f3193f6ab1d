// SPDX-License-Identifier: GPL-2.0
/* A fixture's life: it is built, used from three contexts, and ended in one of three ways. */

#include "soak.h"

/* These leave the disturbances enough of an emulated CPU. */
#define TICK_US		30000
#define BURST		20
#define BURSTS_PER_IO	16

enum ending { BY_REMOVAL, BY_FORCE, BY_LAST_HANDLE };

/* In any context: operations that do not sleep. */
void fix_burst(struct fixture *fix, struct rnd_state *random)
{
	static void (*const operations[])(struct fixture *, struct rnd_state *) = {
		mad_hold, mad_hold, mr_hold, mr_ask, lease_find,
	};
	struct lane *lane = &fix->lanes[below(random, LANES)];
	bool open;

	guard(rcu)();
	/* Pairs with the release in lane_open(). */
	open = smp_load_acquire(&lane->open);
	for (int i = 0; i < BURST; i++) {
		u32 choice = below(random, ARRAY_SIZE(operations) + 1);

		if (choice < ARRAY_SIZE(operations))
			operations[choice](fix, random);
		else if (open)
			drop_in_hold(lane, random);
	}
	if (!below(random, BURSTS_PER_IO))
		mad_send(fix, random);
	if (!below(random, BURSTS_PER_IO) && open)
		mr_start_io(lane, random);
	if (!below(random, 2 * BURSTS_PER_IO))
		fmr_hold(fix);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct ticker *ticker = container_of(timer, struct ticker, timer);

	fix_burst(ticker->fix, &ticker->random);
	lasting_unpark(ticker->fix);
	hrtimer_set_expires(timer, ktime_add_us(ktime_get(), below(&ticker->random, 2 * TICK_US)));
	return HRTIMER_RESTART;
}

static void start_load(struct fixture *fix)
{
	for (int i = 0; i < ARRAY_SIZE(fix->tickers); i++) {
		/* Like a device's, the hard one would be a thread under PREEMPT_RT. */
		enum hrtimer_mode mode = i ? HRTIMER_MODE_REL : HRTIMER_MODE_REL_SOFT;
		struct ticker *ticker = &fix->tickers[i];

		ticker->fix = fix;
		soak_seed(&ticker->random);
		hrtimer_setup(&ticker->timer, tick, CLOCK_MONOTONIC, mode);
		hrtimer_start(&ticker->timer, us_to_ktime(TICK_US), mode);
	}
	for (int i = 0; i < LANES; i++)
		queue_work(soak_threads, &fix->lanes[i].thread);
}

static void stop_load(struct fixture *fix)
{
	WRITE_ONCE(fix->stopping, true);
	for (int i = 0; i < LANES; i++)
		flush_work(&fix->lanes[i].thread);
	for (int i = 0; i < ARRAY_SIZE(fix->tickers); i++)
		hrtimer_cancel(&fix->tickers[i].timer);
}

static struct probe *probe_number(struct fixture *fix, int number)
{
	struct lane *lane = &fix->lanes[number % LANES];

	return number < LANES ? &lane->probe : &lane->ios[number / LANES - 1].probe;
}

#define PROBES (LANES * (1 + IOS))
static_assert(PROBES * 2 * EDGE <= PAGE_SIZE);

static bool allocate_memory(struct fixture *fix)
{
	fix->flats = (u8 *)__get_free_page(GFP_KERNEL);
	if (!fix->flats)
		return false;
	for (int i = 0; i < PROBES; i++) {
		struct probe *probe = probe_number(fix, i);

		probe->flat = fix->flats + i * 2 * EDGE;
		probe->memory = (u8 *)__get_free_pages(GFP_KERNEL, 1);
		if (!probe->memory)
			return false;
	}
	return true;
}

static void free_fixture(struct fixture *fix)
{
	for (int i = 0; i < PROBES; i++)
		free_pages((unsigned long)probe_number(fix, i)->memory, 1);
	free_page((unsigned long)fix->flats);
	kfree(fix);
}

static void domain_released(void *context)
{
	struct fixture *fix = context;

	ib_dealloc_pd(fix->pd);
	complete(&fix->released);
}

/* After success, domain_released() will be called. */
static bool lend_pd(struct fixture *fix)
{
	struct site *site = fix->site;

	guard(mutex)(&site->lock);
	if (site->gone || !ok(fix, address_of_self(site->ib_device, &fix->path)))
		return false;
	fix->pd = ib_alloc_pd(site->ib_device, 0);
	if (!made(fix, fix->pd))
		return false;
	fix->local_dma_lkey = fix->pd->local_dma_lkey;
	fix->domain = ibal_domain_lend(site->device, fix->pd);
	if (made(fix, fix->domain) &&
	    ok(fix, ibal_when_released(fix->domain, domain_released, fix)))
		return true;
	if (!IS_ERR(fix->domain))
		ibal_destroy(fix->domain);
	ibal_put(fix->domain);
	ib_dealloc_pd(fix->pd);
	return false;
}

/* Gives back all that the fixture has, with its handles in a random order, and waits for the PD. */
static void let_go(struct fixture *fix)
{
	void *handles[12 + 2 * LANES] = {
		fix->domain, fix->key, fix->address, fix->endpoint, fix->agent, fix->mrs,
		fix->reserve, fix->waiter, fix->fmrs, fix->default_fmrs, fix->cache, fix->owner,
	};
	int left = ARRAY_SIZE(handles);

	for (int i = 0; i < LANES; i++) {
		handles[left - 1 - i] = fix->lanes[i].fmr;
		handles[left - 1 - LANES - i] = fix->lanes[i].owner;
	}
	WRITE_ONCE(fix->doomed, true);
	mad_unpark(fix);
	mr_unpark(fix);
	lasting_unpark(fix);
	/* The callbacks of these mappings borrow the pool's handle. */
	holds(EVENTUALLY(!atomic_read(&fix->async_mappings)));
	while (left) {
		u32 choice = below(&fix->site->random, left);

		ibal_put(handles[choice]);
		handles[choice] = handles[--left];
	}
	wait_for_completion(&fix->released);
	holds(!atomic_read(&fix->owed));
}

static void destroy_something(struct fixture *fix)
{
	void *objects[] = {
		fix->domain, fix->key, fix->endpoint, fix->agent, fix->mrs, fix->reserve,
		fix->waiter, fix->fmrs, fix->default_fmrs, fix->cache, fix->owner,
		fix->lanes[0].fmr,
	};
	struct rnd_state *random = &fix->site->random;
	void *object = objects[below(random, ARRAY_SIZE(objects))];

	holds(!(below(random, 2) ? ibal_destroy(object) : ibal_destroy_async(object)));
	holds(!ibal_is_live(object));
	msleep(100);
	count(OBJECT_DESTROYED);
}

/* Keeps the load on until the ending is due, and tells the driver how much there has been. */
static void work_until(struct fixture *fix, enum ending ending)
{
	struct site *site = fix->site;
	bool at_work = true;

	while (at_work) {
		int transfers = atomic_read(&fix->transfers);

		scoped_guard(mutex, &site->lock) {
			at_work = !site->gone && (ending == BY_REMOVAL || transfers < FULL_LOAD);
			site->at_work = at_work;
			if (!site->gone)
				atomic64_set(&soak_tally.load[site->link], at_work ? transfers : 0);
			if (!at_work && ending == BY_FORCE)
				WRITE_ONCE(fix->doomed, true);
		}
		msleep(50);
	}
}

static void work_and_end(struct fixture *fix)
{
	static const enum ending endings[12] = {
		[1] = BY_FORCE, [3] = BY_LAST_HANDLE, [8] = BY_FORCE,
	};
	enum ending ending = endings[atomic_fetch_inc(&soak_tally.fixtures) % ARRAY_SIZE(endings)];

	start_load(fix);
	work_until(fix, ending);
	if (site_is_going(fix->site)) {
		while (!completion_done(&fix->released))
			msleep(50);
	} else if (ending == BY_FORCE) {
		destroy_something(fix);
		holds(!ibal_destroy(fix->domain));
	} else {
		count(HANDLES_DROPPED);
	}
	stop_load(fix);
}

void fix_live(struct site *site)
{
	struct fixture *fix = kzalloc_obj(*fix);

	if (!holds(fix))
		return;
	fix->site = site;
	init_completion(&fix->released);
	for (struct lane *lane = fix->lanes; lane < fix->lanes + LANES; lane++) {
		lane->fix = fix;
		soak_seed(&lane->random);
		INIT_WORK(&lane->thread, lane_run);
		for (int i = 0; i < IOS; i++)
			lane->ios[i].lane = lane;
	}
	if (holds(allocate_memory(fix)) && lend_pd(fix)) {
		if (mad_set_up(fix) && mr_set_up(fix) && lasting_set_up(fix))
			work_and_end(fix);
		let_go(fix);
	}
	free_fixture(fix);
}
