// SPDX-License-Identifier: GPL-2.0
/* A ULP that does what calls.h describes, with a peer that is a QP connected to itself. */

#include <linux/miscdevice.h>
#include <linux/vmalloc.h>
#include <rdma/ibal.h>

#include "common/context.h"
#include "common/env.h"
#include "common/qp.h"
#include "mock/mock.h"
#include "calls.h"

#define KERNEL_BYTES (KERNEL_PAGES * PAGE_SIZE)

struct session {
	struct ibal_client *client;
	struct ibal_device *under_test;
	char device_name[48];
	/* Guards the PDs, the peers and the buffer. */
	struct mutex lock;
	struct ib_pd *pds[DOMAINS];
	struct loopback peers[DOMAINS];
	u8 *buffer, *linear, *vmalloced;
	struct page *pages[KERNEL_PAGES];
	void *objects[OBJECT_SLOTS];
	struct ibal_lease leases[LEASE_SLOTS];
	bool remote[LEASE_SLOTS];
};

static void add_device(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct session *session = context;

	if (!session->under_test && !strcmp(dev_name(&ib_device->dev), ibal_test_env.device))
		session->under_test = ibal_get(device);
	if (session->objects[0] || strcmp(dev_name(&ib_device->dev), session->device_name))
		return;
	for (int i = 0; i < DOMAINS; i++) {
		struct ib_pd *pd = ib_alloc_pd(ib_device, 0);

		if (IS_ERR(pd))
			return;
		session->pds[i] = pd;
		session->objects[i] = ibal_domain_lend(device, pd);
	}
}

static void remove_device(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct session *session = context;

	guard(mutex)(&session->lock);
	for (int i = 0; i < DOMAINS; i++) {
		if (!session->pds[i] || session->pds[i]->device != ib_device)
			continue;
		loopback_free(&session->peers[i]);
		ibal_destroy(session->objects[i]);
		ib_dealloc_pd(session->pds[i]);
		session->pds[i] = NULL;
	}
}

static int start(struct session *session, const struct test_call *call)
{
	struct ibal_client_attr attr = {
		.name = "test_regions", .context = session,
		.add = add_device, .remove = remove_device,
	};

	if (session->client)
		return -EALREADY;
	session->buffer = kmalloc(KERNEL_BYTES, GFP_KERNEL);
	session->linear = kmalloc(KERNEL_BYTES, GFP_KERNEL);
	session->vmalloced = vmalloc(KERNEL_BYTES);
	if (!session->buffer || !session->linear || !session->vmalloced)
		return -ENOMEM;
	for (int i = 0; i < KERNEL_BYTES; i++) {
		session->linear[i] = kernel_byte(i);
		session->vmalloced[i] = kernel_byte(i);
	}
	for (int i = 0; i < KERNEL_PAGES; i++)
		session->pages[i] = vmalloc_to_page(session->vmalloced + i * PAGE_SIZE);
	strscpy(session->device_name, call->text);
	session->client = ibal_client_open(&attr);
	return session->objects[DOMAINS - 1] ? 0 : -ENODEV;
}

static unsigned long address_of(struct session *session, const struct test_call *call)
{
	switch (call->memory) {
	case MEMORY_LINEAR:
		return (unsigned long)session->linear + call->start;
	case MEMORY_VMALLOC:
		return (unsigned long)session->vmalloced + call->start;
	default:
		return call->start;
	}
}

static struct ibal_region *make_region(struct session *session, const struct test_call *call)
{
	struct ibal_domain *domain = session->objects[call->parent];
	struct ibal_region_attr attr = {
		.access = call->access,
		.relaxed = call->flags & FLAG_RELAXED,
		.cookie = call->flags & FLAG_COOKIE ? call->text : NULL,
		.cookie_len = call->text_len,
		.cookie_access = call->cookie_access,
		.join_only = call->flags & FLAG_JOIN_ONLY,
	};

	switch (call->memory) {
	case MEMORY_USER:
		return ibal_region_user(domain, u64_to_user_ptr(call->start), call->length, &attr);
	case MEMORY_PAGES:
		return ibal_region_pages(domain, session->pages, KERNEL_PAGES, call->start,
					 call->length, &attr);
	case MEMORY_AGAIN:
		return ibal_region_again(domain, session->objects[call->start % OBJECT_SLOTS],
					 &attr);
	default:
		return ibal_region_kernel(domain, (void *)address_of(session, call), call->length,
					  &attr);
	}
}

static int report(struct test_call *call, const struct ibal_extent *extent)
{
	call->extent = (struct test_extent){
		extent->iova, extent->length, extent->lkey, extent->rkey, extent->ordering
	};
	return 0;
}

static int query(struct session *session, struct test_call *call)
{
	struct ibal_region *region = session->objects[call->slot];
	struct ibal_extent extent;

	return ibal_region_query(region, &extent) ?: report(call, &extent) ?:
	       ibal_id(region, &call->extent.id);
}

static int store(struct session *session, struct test_call *call, void *object)
{
	if (IS_ERR(object))
		return PTR_ERR(object);
	ibal_put(xchg(&session->objects[call->slot], object));
	return 0;
}

static int transfer(struct session *session, const struct test_call *call)
{
	struct loopback *peer = &session->peers[call->parent % DOMAINS];
	void __user *bytes = u64_to_user_ptr(call->start);
	bool reads = call->op == OP_PEER_READ;
	struct ib_pd *pd;
	int status;

	guard(mutex)(&session->lock);
	pd = session->pds[call->parent % DOMAINS];
	if (!pd || call->length > KERNEL_BYTES)
		return -EINVAL;
	if (copy_from_user(session->buffer, bytes, call->length))
		return -EFAULT;
	status = peer_copy(peer, pd, reads ? IB_WR_RDMA_READ : IB_WR_RDMA_WRITE, session->buffer,
			   call->length, call->extent.iova, call->extent.rkey);
	if (status)
		return status == IB_WC_REM_ACCESS_ERR ? -EACCES : -EIO;
	return reads && copy_to_user(bytes, session->buffer, call->length) ? -EFAULT : 0;
}

static int invalidate(struct session *session, const struct test_call *call)
{
	struct ib_send_wr send = {
		.opcode = IB_WR_SEND_WITH_INV, .ex.invalidate_rkey = call->extent.rkey,
	};
	struct loopback peer;
	struct ib_recv_wr receive = { .wr_cqe = &peer.receive };
	int status;

	guard(mutex)(&session->lock);
	if (!session->pds[call->parent % DOMAINS])
		return -EINVAL;
	status = loopback_make(&peer, session->pds[call->parent % DOMAINS]) ?:
		 ib_post_recv(peer.qp, &receive, NULL) ?: loopback_run(&peer, &send, &send);
	loopback_free(&peer);
	return status ? -EIO : 0;
}

static int leased(struct session *session, struct test_call *call)
{
	session->remote[call->slot % LEASE_SLOTS] = call->access & ~IB_ACCESS_LOCAL_WRITE;
	return report(call, &session->leases[call->slot % LEASE_SLOTS].extent);
}

struct release {
	struct completion done;
	struct task_struct *caller;
	int error;
};

static void released(void *context, int error)
{
	struct release *release = context;

	if (current != release->caller)
		might_sleep();
	release->error = error;
	complete(&release->done);
}

/* As a completion handler would. */
static int release_with_irqs_off(struct ibal_cache_owner *owner, struct ibal_lease *lease)
{
	guard(interrupts_off)();
	return ibal_lease_release(owner, lease);
}

static int release_async(struct ibal_cache_owner *owner, struct ibal_lease *lease)
{
	struct release release = { COMPLETION_INITIALIZER_ONSTACK(release.done), current };
	int error;

	scoped_guard(interrupts_off)
		error = ibal_lease_release_async(owner, lease, released, &release);
	if (error)
		return error;
	wait_for_completion(&release.done);
	return release.error;
}

static int set_mock(u32 flags)
{
	struct ibal_mock *mock = symbol_get(ibal_mock);
	int error = 0;

	if (!mock)
		return -ENODEV;
	symbol_get(ibal_mock_impersonate)(flags & MOCK_CXGB4 ? "cxgb4" :
					  flags & MOCK_USER_MRS ? "mlx5" : NULL);
	symbol_put(ibal_mock_impersonate);
	WRITE_ONCE(mock->one_lkey, flags & MOCK_ONE_LKEY);
	atomic_set(&mock->fail_alloc_mr, !!(flags & MOCK_FAIL_ALLOC));
	atomic_set(&mock->fail_send_wr, !!(flags & MOCK_FAIL_POST));
	atomic_set(&mock->fail_dereg_mr, !!(flags & MOCK_KEEP_MR));
	if (flags & MOCK_FREE_KEPT_MR) {
		error = symbol_get(ibal_mock_free_kept_mr)();
		symbol_put(ibal_mock_free_kept_mr);
	}
	symbol_put(ibal_mock);
	return error;
}

static int obey(struct session *session, struct test_call *call)
{
	enum ibal_space space = call->memory == MEMORY_USER ? IBAL_SPACE_USER : IBAL_SPACE_KERNEL;
	void *object = session->objects[call->slot], *parent = session->objects[call->parent];
	struct ibal_lease *lease = &session->leases[call->slot % LEASE_SLOTS];
	unsigned long address = address_of(session, call);
	struct ibal_cache_attr cache = {
		.max_entries = call->start,
		.max_bytes = call->length,
		.covering = call->flags & FLAG_COVERING,
		.flags = (call->flags & FLAG_LAZY ? IBAL_CACHE_UNSAFE_LAZY_REMOTE : 0) |
			 (call->flags & FLAG_UNKNOWN),
	};

	switch (call->op) {
	case OP_START:
		return start(session, call);
	case OP_REGION:
		return store(session, call, make_region(session, call)) ?: query(session, call);
	case OP_CACHE:
		return store(session, call, ibal_cache_create(parent, &cache));
	case OP_OWNER:
		return store(session, call, ibal_cache_owner_create(parent));
	case OP_FIND_ID:
		object = ibal_find(session->client, IBAL_TYPE_REGION, call->extent.id);
		return store(session, call, object) ?: query(session, call);
	case OP_FIND_LKEY:
		object = ibal_region_find_lkey(session->client, call->extent.lkey, call->extent.id);
		return store(session, call, object) ?: query(session, call);
	case OP_SECOND_DEVICE:
		return store(session, call, ibal_domain_create(session->under_test));
	case OP_QUERY:
		return query(session, call);
	case OP_PUT:
		return store(session, call, NULL);
	case OP_DESTROY:
		return ibal_destroy(object);
	case OP_DESTROY_ASYNC:
		return ibal_destroy_async(object);
	case OP_TRY_DESTROY:
		return ibal_try_destroy(object);
	case OP_FORBID_RELAXED:
		return ibal_domain_forbid_relaxed(object);
	case OP_FLUSH:
		return ibal_cache_flush(object, space, address, call->length);
	case OP_LEASE:
		return ibal_lease_get(parent, space, address, call->length, call->access, lease) ?:
		       leased(session, call);
	case OP_FIND_LEASE:
		return ibal_lease_find(parent, space, address, call->length, call->access, lease) ?:
		       leased(session, call);
	case OP_IS_STALE:
		return ibal_lease_is_stale(parent, lease);
	case OP_RELEASE:
		if (session->remote[call->slot % LEASE_SLOTS] && !(call->flags & FLAG_LAZY))
			return ibal_lease_release(parent, lease);
		return release_with_irqs_off(parent, lease);
	case OP_RELEASE_ASYNC:
		return release_async(parent, lease);
	case OP_PEER_READ:
	case OP_PEER_WRITE:
		return transfer(session, call);
	case OP_PEER_INVALIDATE:
		return invalidate(session, call);
	case OP_MOCK:
		return set_mock(call->flags);
	default:
		return -ENOTTY;
	}
}

static long session_ioctl(struct file *file, unsigned int command, unsigned long arg)
{
	struct test_call call;
	int result;

	if (command != TEST_CALL)
		return -ENOTTY;
	if (copy_from_user(&call, (void __user *)arg, sizeof(call)))
		return -EFAULT;
	if (call.slot >= OBJECT_SLOTS || call.parent >= OBJECT_SLOTS)
		return -EBADSLT;
	result = obey(file->private_data, &call);
	return copy_to_user((void __user *)arg, &call, sizeof(call)) ? -EFAULT : result;
}

static int session_open(struct inode *inode, struct file *file)
{
	struct session *session = kvzalloc_obj(*session);

	if (!session)
		return -ENOMEM;
	mutex_init(&session->lock);
	file->private_data = session;
	return 0;
}

static int session_release(struct inode *inode, struct file *file)
{
	struct session *session = file->private_data;

	ibal_client_close(session->client);
	ibal_put(session->under_test);
	for (int i = 0; i < OBJECT_SLOTS; i++)
		ibal_put(session->objects[i]);
	kfree(session->buffer);
	kfree(session->linear);
	vfree(session->vmalloced);
	kvfree(session);
	return 0;
}

static const struct file_operations session_fops = {
	.owner = THIS_MODULE,
	.open = session_open,
	.release = session_release,
	.unlocked_ioctl = session_ioctl,
};

static struct miscdevice test_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &session_fops,
};
module_misc_device(test_device);

MODULE_DESCRIPTION("Test ULP that lets processes use ibal's regions and cache");
MODULE_LICENSE("GPL");
