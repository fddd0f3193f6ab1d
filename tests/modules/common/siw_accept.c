// SPDX-License-Identifier: GPL-2.0
/*
 * Mends a lost wake-up in siw. siw_accept() sends the MPA reply, and only then installs the QP's
 * sk_data_ready(). A first message that arrives in between stays in the socket for good, with any
 * ULP. So watch the first data of each socket that the kernel uses, and if it is still unread when
 * the socket has the QP's callback, call that. The call is traced and thus watched too, so it is
 * repeated if siw finds the QP locked.
 */

#include <linux/module.h>
#include <net/tcp.h>
#include <trace/events/sock.h>

#include "env_internal.h"

/* The MPA request, its private data, and the first message. */
#define FIRST_SEGMENTS 3

struct unread {
	struct delayed_work work;
	struct sock *sk;
};

static struct workqueue_struct *queue;
static atomic_t watched;

/* By name, since it can be installed already while the tracepoint fires for the old one. */
static bool has_qp_callback(struct sock *sk)
{
	char name[32];

	snprintf(name, sizeof(name), "%ps", READ_ONCE(sk->sk_data_ready));
	return strstarts(name, "siw_qp_llp_data_ready");
}

static void check_unread(struct work_struct *work)
{
	struct unread *unread = container_of(work, struct unread, work.work);
	struct sock *sk = unread->sk;
	bool waiting;

	lock_sock(sk);
	waiting = sk->sk_state == TCP_ESTABLISHED && tcp_inq(sk);
	if (waiting && has_qp_callback(sk)) {
		local_bh_disable();
		sk->sk_data_ready(sk);
		local_bh_enable();
		waiting = false;
	}
	release_sock(sk);

	if (waiting && READ_ONCE(ibal_test_env.siw_device[0])) {
		queue_delayed_work(queue, &unread->work, 1);
		return;
	}
	sock_put(sk);
	kfree(unread);
	if (atomic_dec_and_test(&watched))
		wake_up_var(&watched);
}

static void on_data_ready(void *unused, const struct sock *socket)
{
	struct sock *sk = (struct sock *)socket;
	struct unread *unread;

	if (!READ_ONCE(sk->sk_user_data) || !sk_is_tcp(sk) ||
	    sk->sk_state != TCP_ESTABLISHED || tcp_sk(sk)->data_segs_in > FIRST_SEGMENTS)
		return;
	unread = kmalloc_obj(*unread, GFP_ATOMIC);
	if (!unread)
		return;
	INIT_DELAYED_WORK(&unread->work, check_unread);
	sock_hold(sk);
	unread->sk = sk;
	atomic_inc(&watched);
	queue_delayed_work(queue, &unread->work, 1);
}

int siw_accept_init(void)
{
	int error;

	if (!ibal_test_env.siw_device[0])
		return 0;
	queue = alloc_ordered_workqueue("ibal_test_siw", 0);
	if (!queue)
		return -ENOMEM;
	error = register_trace_sk_data_ready(on_data_ready, NULL);
	if (error)
		destroy_workqueue(queue);
	return error;
}

void siw_accept_exit(void)
{
	if (!queue)
		return;
	unregister_trace_sk_data_ready(on_data_ready, NULL);
	tracepoint_synchronize_unregister();
	WRITE_ONCE(ibal_test_env.siw_device[0], 0);
	wait_var_event(&watched, !atomic_read(&watched));
	destroy_workqueue(queue);
}
