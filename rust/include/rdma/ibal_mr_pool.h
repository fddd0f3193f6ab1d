/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A drop-in for the RDMA core's ib_mr_pool calls. Compile every file of a
 * ULP with "-include rdma/ibal_mr_pool.h", and it needs no other change.
 *
 * This header includes nothing, so that a file's own pr_fmt and the like still
 * come before the kernel's headers. Those then declare the renamed calls
 * again, so the compiler checks that the signatures match.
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
 * @qp: the QP, in whose PD the MRs are allocated
 * @list: an initialised list head. Its address and the PD identify the pool.
 *	The list itself stays empty.
 * @nr: how many MRs to allocate
 * @type: their type
 * @max_num_sg: the most data entries in each MR
 * @max_num_meta_sg: the most protection entries in each MR, for
 *	%IB_MR_TYPE_INTEGRITY
 *
 * Context: Sleeps.
 * Return: 0 or a negative errno. A failure calls ibal_mr_pool_destroy() on @list,
 * so it also frees the MRs of an earlier init.
 */
int ibal_mr_pool_init(struct ib_qp *qp, struct list_head *list, int nr, enum ib_mr_type type,
		      unsigned int max_num_sg, unsigned int max_num_meta_sg);

/**
 * ibal_mr_pool_get() - ib_mr_pool_get(): take an MR
 * @qp: the QP
 * @list: the list
 *
 * The MR is in the state that its last user left it in.
 *
 * Context: Any but NMI.
 * Return: The MR, or %NULL if all are in use.
 */
struct ib_mr *ibal_mr_pool_get(struct ib_qp *qp, struct list_head *list);

/**
 * ibal_mr_pool_put() - ib_mr_pool_put(): give an MR back
 * @qp: the QP
 * @list: the list that @mr came from
 * @mr: the MR. ibal neither invalidates nor unmaps it.
 *
 * Context: Any but NMI.
 */
void ibal_mr_pool_put(struct ib_qp *qp, struct list_head *list, struct ib_mr *mr);

/**
 * ibal_mr_pool_destroy() - ib_mr_pool_destroy(): deregister the idle MRs
 * @qp: the QP
 * @list: the list
 *
 * An MR that is in use stays valid. Once it is put, it is on @list, as it would
 * be with the core, and the next destroy deregisters it.
 *
 * Context: Sleeps.
 */
void ibal_mr_pool_destroy(struct ib_qp *qp, struct list_head *list);

/**
 * ibal_mr_pool_destroy_qp() - ib_destroy_qp_user(): destroy a QP and its pools
 * @qp: the QP
 * @udata: passed to ib_destroy_qp_user()
 *
 * The core frees the MRs on a QP's rdma_mrs and sig_mrs with the QP, and a ULP
 * may rely on that. So this destroys the pools of those two lists first.
 *
 * Context: Sleeps.
 * Return: What ib_destroy_qp_user() returns.
 */
int ibal_mr_pool_destroy_qp(struct ib_qp *qp, struct ib_udata *udata);

/**
 * ibal_mr_pool_destroy_cm_qp() - rdma_destroy_qp(): destroy a QP and its pools
 * @id: the CM ID whose QP to destroy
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
