/* Protection domains, regions, windows and device memory. */
#include <sys/mman.h>

#include "ibverbs.h"

#define HUGE_PAGE_LOG 21
#define HUGE_PAGE (1 << HUGE_PAGE_LOG)
#define MAX_DM_LOG_ALIGN 12

static struct ibv_pd *new_pd(struct ibv_context *context, struct ibv_pd *base)
{
	struct ibv_pd *pd = vb_new(sizeof(*pd));

	if (!pd)
		return NULL;
	pd->context = context;
	return vb_made(pd, VB_CONTEXT_CALL(context, alloc_pd, pd, base));
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	return new_pd(context, NULL);
}

/* The adapter keeps its queues to itself, so it never calls the allocators. */
static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
	uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;

	if (!attr->pd || attr->comp_mask & ~known)
		return vb_null(EINVAL);
	return new_pd(context, attr->pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return vb_delete(pd);
}

/* A thread domain is a promise that the adapter has no use for. */
static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct ibv_td *td = attr->comp_mask ? vb_null(EINVAL) : malloc(sizeof(*td));

	if (td)
		td->context = context;
	return td;
}

static int dealloc_td(struct ibv_td *td)
{
	free(td);
	return 0;
}

/* In device memory, addr is an offset. */
static struct ibv_mr *new_mr(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access,
			     struct ibv_dm *dm)
{
	struct ibv_mr *mr = vb_new(sizeof(*mr));

	if (!mr)
		return NULL;
	*mr = (struct ibv_mr){ .context = pd->context, .pd = pd, .addr = addr, .length = length };
	return vb_made(mr, VB_CALL(pd, reg_mr, mr, iova, access, dm));
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	return new_mr(pd, addr, length, iova, access, NULL);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
	return new_mr(pd, addr, length, iova, access, NULL);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return new_mr(pd, addr, length, (uintptr_t)addr, access, NULL);
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	if (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED || (flags & IBV_REREG_MR_CHANGE_TRANSLATION && (!addr || !length)) ||
	    (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))) {
		errno = EINVAL;
		return IBV_REREG_MR_ERR_INPUT;
	}
	if (vb_code(VB_CALL(mr, rereg_mr, mr, flags, pd, (uintptr_t)addr, length, access)))
		return IBV_REREG_MR_ERR_CMD;
	if (flags & IBV_REREG_MR_CHANGE_PD)
		mr->pd = pd;
	if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
		mr->addr = addr;
		mr->length = length;
	}
	return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return vb_delete(mr);
}

/* Pages fault in as they are touched, so advice needs only to be checked. */
static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sge,
		     uint32_t count)
{
	if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return vb_code(EOPNOTSUPP);
	if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH || !count)
		return vb_code(EINVAL);
	return vb_code(VB_CALL(pd, advise_mr, pd, sge, count, advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE));
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = type == IBV_MW_TYPE_1 || type == IBV_MW_TYPE_2 ? vb_new(sizeof(*mw)) : vb_null(EINVAL);

	if (!mw)
		return NULL;
	*mw = (struct ibv_mw){ .context = pd->context, .pd = pd, .type = type };
	return vb_made(mw, VB_CALL(pd, alloc_mw, mw));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = bind->wr_id,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = bind->send_flags,
		.bind_mw = { .mw = mw, .rkey = ibv_inc_rkey(mw->rkey), .bind_info = bind->bind_info },
	};
	int err = ibv_post_send(qp, &wr, &bad);

	if (!err)
		mw->rkey = wr.bind_mw.rkey;
	return err;
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return vb_delete(mw);
}

static int copy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *host, size_t length)
{
	return vb_code(VB_CALL(dm, copy_dm, dm, offset, (void *)host, length, true));
}

static int copy_from_dm(void *host, struct ibv_dm *dm, uint64_t offset, size_t length)
{
	return vb_code(VB_CALL(dm, copy_dm, dm, offset, host, length, false));
}

static struct ibv_dm *new_dm(struct ibv_context *context)
{
	struct ibv_dm *dm = vb_new(sizeof(*dm));

	if (dm)
		*dm = (struct ibv_dm){ context, copy_to_dm, copy_from_dm, IBV_DM_MASK_HANDLE, 0 };
	return dm;
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	struct ibv_dm *dm = attr->comp_mask || attr->log_align_req > MAX_DM_LOG_ALIGN ? vb_null(EINVAL) : new_dm(context);

	return dm ? vb_made(dm, VB_CONTEXT_CALL(context, alloc_dm, dm, attr->length)) : NULL;
}

static int free_dm(struct ibv_dm *dm)
{
	return vb_delete(dm);
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length,
				unsigned int access)
{
	struct ibv_mr *mr = new_mr(pd, (void *)(uintptr_t)offset, length, 0, access, dm);

	if (mr)
		mr->addr = NULL;
	return mr;
}

/* The adapter's queues are never on huge pages, but a program that insists on
 * them fails where it would with the card. */
int vb_check_alloc_type(const char *variable)
{
	const char *type = getenv(variable);
	void *page;

	if (!type || strcasecmp(type, "HUGE"))
		return 0;
	page = mmap(NULL, HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | HUGE_PAGE_LOG << MAP_HUGE_SHIFT, -1, 0);
	if (page == MAP_FAILED)
		return ENOMEM;
	munmap(page, HUGE_PAGE);
	return 0;
}

/* An import is a second name for an object. Destroying either name destroys the object. */

struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t handle)
{
	struct ibv_pd *pd = vb_new(sizeof(*pd));

	if (!pd)
		return NULL;
	*pd = (struct ibv_pd){ .context = context, .handle = handle };
	return vb_made(pd, VB_CONTEXT_CALL(context, import, VB_PD, handle, pd));
}

struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t handle)
{
	struct ibv_mr *mr = vb_new(sizeof(*mr));

	if (!mr)
		return NULL;
	*mr = (struct ibv_mr){ .context = pd->context, .pd = pd, .handle = handle };
	return vb_made(mr, VB_CONTEXT_CALL(pd->context, import, VB_MR, handle, mr));
}

struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t handle)
{
	struct ibv_dm *dm = new_dm(context);

	if (!dm)
		return NULL;
	dm->handle = handle;
	return vb_made(dm, VB_CONTEXT_CALL(context, import, VB_DM, handle, dm));
}

static void unimport(void *object)
{
	if (vb_live(object))
		verbena_core.forget(object);
	vb_free(object);
}

void ibv_unimport_pd(struct ibv_pd *pd)
{
	unimport(pd);
}

void ibv_unimport_mr(struct ibv_mr *mr)
{
	unimport(mr);
}

void ibv_unimport_dm(struct ibv_dm *dm)
{
	unimport(dm);
}

/* Newer programs ask the provider for their buffers. Any memory suits this one. */

struct ibv_buf;

void *ibv_alloc_buf(struct ibv_pd *, size_t size, struct ibv_buf **buf)
{
	void *memory;

	if (vb_code(size ? posix_memalign(&memory, sysconf(_SC_PAGESIZE), size) : EINVAL))
		return NULL;
	*buf = memory;
	return memset(memory, 0, size);
}

void ibv_free_buf(struct ibv_buf *buf)
{
	free(buf);
}

struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *, void *addr, size_t length, int access)
{
	return ibv_reg_mr(pd, addr, length, access);
}

void vb_memory_ops(struct verbs_context *verbs)
{
	verbs->alloc_parent_domain = alloc_parent_domain;
	verbs->alloc_td = alloc_td;
	verbs->dealloc_td = dealloc_td;
	verbs->advise_mr = advise_mr;
	verbs->alloc_dm = alloc_dm;
	verbs->free_dm = free_dm;
	verbs->reg_dm_mr = reg_dm_mr;
	verbs->context.ops.alloc_mw = alloc_mw;
	verbs->context.ops.bind_mw = bind_mw;
	verbs->context.ops.dealloc_mw = dealloc_mw;
}
