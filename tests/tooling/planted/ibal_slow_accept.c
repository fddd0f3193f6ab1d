// SPDX-License-Identifier: GPL-2.0
/* Holds siw_accept() up after its MPA reply, until the peer's first message is in the socket. */

#include <linux/iopoll.h>
#include <linux/module.h>
#include <linux/tracepoint.h>
#include <net/tcp.h>

/* This is a busy wait, which must end before the kernel sees a lockup. */
#define MOST_USECS (5 * USEC_PER_SEC)

static struct tracepoint *sent;

static void on_sent(void *unused, struct sock *sk, int length, int flags)
{
	struct tcp_sock *tcp = tcp_sk(sk);

	if (!sk_is_tcp(sk) || !sk->sk_user_data || tcp->data_segs_out != 1 || !tcp->data_segs_in)
		return;
	if (!poll_timeout_us_atomic(cpu_relax(), READ_ONCE(tcp->rcv_nxt) != tcp->copied_seq, 100,
				    MOST_USECS, false))
		pr_info("ibal_slow_accept: a message came early\n");
}

static void find(struct tracepoint *tracepoint, void *unused)
{
	if (!strcmp(tracepoint->name, "sock_send_length"))
		sent = tracepoint;
}

static int __init slow_accept_init(void)
{
	for_each_kernel_tracepoint(find, NULL);
	return sent ? tracepoint_probe_register(sent, on_sent, NULL) : -ENOENT;
}
module_init(slow_accept_init);

static void __exit slow_accept_exit(void)
{
	tracepoint_probe_unregister(sent, on_sent, NULL);
	tracepoint_synchronize_unregister();
}
module_exit(slow_accept_exit);

MODULE_DESCRIPTION("Provokes siw's lost wake-up, for ibal's test harness");
MODULE_LICENSE("GPL");
