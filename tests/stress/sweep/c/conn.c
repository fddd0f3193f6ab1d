// SPDX-License-Identifier: GPL-2.0
/* Stories of the request API. A failed post can end the connection instead of the call. */

#include "fixture.h"

static void on_done(struct ibal_io *io, int err)
{
	ENSURE(err != -EIO);
	complete(&fix.called);
}

static void on_failed(struct ib_cq *cq, struct ib_wc *wc)
{
}

static const struct ibal_conn_attr conn_attr = {
	.done = on_done, .failed = on_failed, .min_mrs = FIX_PAGES, .max_mrs = FIX_PAGES,
	.max_pages = 2,
};

static void open_once(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct ib_pd *pd = ib_alloc_pd(ib_device, 0);
	struct loopback own = {};

	if (WARN_ON(IS_ERR(pd)))
		return;
	if (strstarts(dev_name(&ib_device->dev), "mock") && !WARN_ON(loopback_make(&own, pd)))
		WARN_ON(ibal_conn_close(ibal_conn_open(own.qp, &conn_attr)));
	loopback_free(&own);
	ib_dealloc_pd(pd);
}

void conn_open_client(void)
{
	struct ibal_client_attr attr = { .name = "sweep", .add = open_once };

	ibal_client_close(ibal_client_open(&attr));
}

static struct ibal_conn *open_conn(struct ib_qp *qp)
{
	return SWEPT("memory alloc_mr", ibal_conn_open_for(THIS_MODULE, "sweep", qp, &conn_attr));
}

/* Whatever has happened to it, the request is then idle and its key dead. */
static void close_conn(struct ibal_conn *conn, struct ibal_io *io, struct ibal_mr_desc *desc)
{
	ENSURE(!ibal_conn_close(conn));
	SWEPT("none", ibal_io_release(io));
	ENSURE(key_is_dead(desc->address, desc->rkey));
}

static void request(bool cancel)
{
	struct ibal_mr_map_attr attr = {
		.pages = fix.pages, .count = FIX_PAGES, .access = ALL_RIGHTS,
	};
	struct ibal_mr_desc descs[FIX_PAGES] = {};
	struct ibal_io io = {};
	struct ibal_conn *conn;

	if (!ENSURE(!loopback_make(&fix.lent, fix.pd)))
		return;
	conn = cancel ? ibal_conn_open(fix.lent.qp, &conn_attr) : open_conn(fix.lent.qp);
	SWEPT("map_mr dma_map", ibal_io_map(conn, &io, &attr, descs, FIX_PAGES));
	SWEPT("send_wr", ibal_io_send(conn, &io, NULL));
	if (cancel) {
		SWEPT("send_wr", ibal_io_cancel(&io));
	} else {
		SWEPT("send_wr", ibal_io_finish(conn, &io, NULL));
		ENSURE(was_called());
	}
	ENSURE(key_is_dead(descs->address, descs->rkey));
	close_conn(conn, &io, descs);
}

static void conn_finish(void)
{
	request(false);
}

static void conn_cancel(void)
{
	request(true);
}

static void conn_integrity(void)
{
	struct ib_sig_attrs checks = {};
	struct ibal_mr_desc desc = {};
	struct ib_mr_status status;
	struct scatterlist data;
	struct ibal_mr_integrity_attr attr = {
		.data = &data, .data_count = 1, .sig_attrs = &checks, .access = ALL_RIGHTS,
	};
	struct ibal_io io = {};
	struct ibal_conn *conn;

	if (!ENSURE(!loopback_make(&fix.lent, fix.pd)))
		return;
	/* As if it had been created with IB_QP_CREATE_INTEGRITY_EN. */
	fix.lent.qp->integrity_en = true;
	conn = open_conn(fix.lent.qp);
	sg_init_one(&data, fix.memory, PAGE_SIZE);
	sg_dma_address(&data) = fix_addresses()[0];
	sg_dma_len(&data) = PAGE_SIZE;
	SWEPT("map_mr", ibal_io_map_integrity(conn, &io, &attr, &desc, &status));
	ENSURE(!ibal_io_send(conn, &io, NULL));
	SWEPT("check_mr", ibal_io_cancel(&io));
	close_conn(conn, &io, &desc);
}

const struct story conn_stories[] = {
	STORY(conn_finish, "mock_bounce"),
	STORY(conn_cancel, "mock_iommu"),
	STORY(conn_integrity, "mock_iommu"),
	{}
};
