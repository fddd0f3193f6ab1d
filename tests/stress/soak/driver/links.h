/* SPDX-License-Identifier: GPL-2.0 */
/* Deletes and adds the links in turn. Starting "rdma" each time would take longer than that. */

#ifndef IBAL_TESTS_SOAK_LINKS_H
#define IBAL_TESTS_SOAK_LINKS_H

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>

#include "board.h"

#define UNPLUG_PERIOD_MS 3000

struct message {
	struct nlmsghdr header;
	char attributes[8192];
};

static int netlink;

/* The link and its network device have the same name. */
static inline const char *link_name(int link)
{
	static char name[16];

	snprintf(name, sizeof(name), LINK_PREFIX "%d", link);
	return name;
}

static inline void begin_message(struct message *message, int command, int flags)
{
	message->header = (struct nlmsghdr){
		.nlmsg_len = NLMSG_HDRLEN,
		.nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command),
		.nlmsg_flags = NLM_F_REQUEST | flags,
	};
}

static inline void add_attribute(struct message *message, int type, const void *value, size_t size)
{
	char *end = (char *)message + message->header.nlmsg_len;

	memcpy(end, &(struct nlattr){ NLA_HDRLEN + size, type }, NLA_HDRLEN);
	memcpy(end + NLA_HDRLEN, value, size);
	message->header.nlmsg_len += NLA_HDRLEN + NLA_ALIGN(size);
}

static inline void add_text(struct message *message, int type, const char *text)
{
	add_attribute(message, type, text, strlen(text) + 1);
}

static inline void *find_attribute(struct nlmsghdr *header, int type)
{
	char *next = NLMSG_DATA(header);

	for (;;) {
		struct nlattr *attribute = (struct nlattr *)next;

		holds(next < (char *)header + header->nlmsg_len);
		if (attribute->nla_type == type)
			return next + NLA_HDRLEN;
		next += NLA_ALIGN(attribute->nla_len);
	}
}

static inline void send_message(struct message *message)
{
	expect(message->header.nlmsg_len, send(netlink, message, message->header.nlmsg_len, 0));
}

/* Returns the kernel's 0 or negative errno. */
static inline int request(struct message *message)
{
	send_message(message);
	holds(recv(netlink, message, sizeof(*message), 0) > 0);
	expect(NLMSG_ERROR, message->header.nlmsg_type);
	return ((struct nlmsgerr *)NLMSG_DATA(&message->header))->error;
}

static inline __u32 index_of(const char *name)
{
	struct message message;
	__u32 index = -1;

	begin_message(&message, RDMA_NLDEV_CMD_GET, NLM_F_DUMP);
	send_message(&message);
	for (;;) {
		long left = recv(netlink, &message, sizeof(message), 0);
		struct nlmsghdr *device = &message.header;

		holds(left > 0);
		for (; NLMSG_OK(device, left); device = NLMSG_NEXT(device, left)) {
			if (device->nlmsg_type == NLMSG_DONE)
				return index;
			if (!strcmp(find_attribute(device, RDMA_NLDEV_ATTR_DEV_NAME), name))
				index = *(__u32 *)find_attribute(device, RDMA_NLDEV_ATTR_DEV_INDEX);
		}
	}
}

static inline void replug_device(const char *name, const char *type, const char *netdev)
{
	__u32 index = index_of(name);
	struct message message = {};

	begin_message(&message, RDMA_NLDEV_CMD_DELLINK, NLM_F_ACK);
	add_attribute(&message, RDMA_NLDEV_ATTR_DEV_INDEX, &index, sizeof(index));
	ok(request(&message));

	begin_message(&message, RDMA_NLDEV_CMD_NEWLINK, NLM_F_ACK);
	add_text(&message, RDMA_NLDEV_ATTR_DEV_NAME, name);
	add_text(&message, RDMA_NLDEV_ATTR_LINK_TYPE, type);
	add_text(&message, RDMA_NLDEV_ATTR_NDEV_NAME, netdev);
	ok(request(&message));
}

static inline void replug(int link)
{
	const char *name = link_name(link);

	board->plugs[link]++;
	replug_device(name, "rxe", name);
	board->plugs[link]++;
	board->counts[UNPLUG]++;
}

static inline void open_netlink(void)
{
	netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	holds(netlink >= 0);
}

static inline void unplug_siw(int unused)
{
	const char *name = getenv("SIW_LINK"), *netdev = getenv("SIW_NETDEV");

	(void)unused;
	holds(name && netdev);
	open_netlink();
	while (rest_about_ms(14000) && await_rust_load(ON_SIW)) {
		rest_about_ms(500);
		replug_device(name, "siw", netdev);
		board->counts[SIW_UNPLUG]++;
	}
}

static inline void unplug_links(int unused)
{
	(void)unused;
	open_netlink();
	for (int link = 0; await_load(link); link = (link + 1) % LINKS) {
		long started = now_ms();

		replug(link);
		/* Now and then once more, while the ULPs are still setting up. */
		if (!below(20) && rest_ms(below(500)))
			replug(link);
		rest_ms(started + UNPLUG_PERIOD_MS - now_ms());
	}
}

#endif /* IBAL_TESTS_SOAK_LINKS_H */
