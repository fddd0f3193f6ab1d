/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The core's ib_mr_pool calls on ibal's pool engine. Compile every file of a
 * ULP with "-include rdma/ibal_mr_pool.h", and it needs no other change.
 *
 * This header includes nothing, so that a file's own pr_fmt and the like still
 * come before the kernel's headers. Those then declare the renamed calls once
 * more, which has the compiler compare the signatures.
 */

#ifndef _RDMA_IBAL_MR_POOL_H
#define _RDMA_IBAL_MR_POOL_H

enum ib_mr_type;
struct ib_mr;
struct ib_qp;
struct ib_udata;
struct list_head;
struct rdma_cm_id;

/**
 * ibal_mr_pool_init() - ib_mr_pool_init(): add a fixed number of MRs to a list
 * @qp: the QP, whose PD the MRs are made in
 * @list: an initialised list head. Its address and the PD name the pool; it stays empty.
 * @nr: how many MRs to make
 * @type: their type
 * @max_num_sg: the data entries of each
 * @max_num_meta_sg: the protection entries of each, for %IB_MR_TYPE_INTEGRITY
 *
 * Context: Sleeps.
 * Return: 0, or an errno after ibal_mr_pool_destroy().
 */
int ibal_mr_pool_init(struct ib_qp *qp, struct list_head *list, int nr, enum ib_mr_type type,
		      unsigned int max_num_sg, unsigned int max_num_meta_sg);

/**
 * ibal_mr_pool_get() - ib_mr_pool_get(): take an MR, as its last holder left it
 * @qp: the QP
 * @list: the list
 *
 * Context: Any but NMI.
 * Return: The MR, or %NULL if all are out.
 */
struct ib_mr *ibal_mr_pool_get(struct ib_qp *qp, struct list_head *list);

/**
 * ibal_mr_pool_put() - ib_mr_pool_put(): give an MR back
 * @qp: the QP
 * @list: the list that @mr came from
 * @mr: the MR. Nothing invalidates or unmaps it.
 *
 * Context: Any but NMI.
 */
void ibal_mr_pool_put(struct ib_qp *qp, struct list_head *list, struct ib_mr *mr);

/**
 * ibal_mr_pool_destroy() - ib_mr_pool_destroy(): deregister the MRs that are not out
 * @qp: the QP
 * @list: the list
 *
 * An MR that is out stays valid. Once put, it is on @list as the core would
 * have it, for the next destroy.
 *
 * Context: Sleeps.
 */
void ibal_mr_pool_destroy(struct ib_qp *qp, struct list_head *list);

/**
 * ibal_mr_pool_destroy_qp() - ib_destroy_qp_user(), which also ends the QP's pools
 * @qp: the QP
 * @udata: as for the core
 *
 * The core frees the MRs on a QP's rdma_mrs and sig_mrs with the QP, and a ULP
 * may count on that.
 *
 * Context: Sleeps.
 * Return: What the core returns.
 */
int ibal_mr_pool_destroy_qp(struct ib_qp *qp, struct ib_udata *udata);

/**
 * ibal_mr_pool_destroy_cm_qp() - the same for rdma_destroy_qp()
 * @id: the connection whose QP goes
 *
 * Context: Sleeps.
 */
void ibal_mr_pool_destroy_cm_qp(struct rdma_cm_id *id);

#define ib_mr_pool_init		ibal_mr_pool_init
#define ib_mr_pool_get		ibal_mr_pool_get
#define ib_mr_pool_put		ibal_mr_pool_put
#define ib_mr_pool_destroy	ibal_mr_pool_destroy
#define ib_destroy_qp_user	ibal_mr_pool_destroy_qp
#define rdma_destroy_qp		ibal_mr_pool_destroy_cm_qp

/* After ib_verbs.h, it is too late to rename what its inline function calls. */
#ifdef IB_VERBS_H
#define ib_destroy_qp(qp)	ibal_mr_pool_destroy_qp(qp, NULL)
#endif

#endif /* _RDMA_IBAL_MR_POOL_H */
