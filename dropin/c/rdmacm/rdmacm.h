/* What the files of librdmacm share. */
#pragma once

#include "../layer.h"

#define ID(public) ((struct vb_id *)(public))

/* Calls the core about an id, and returns 0 or an errno. */
#define CM_CALL(id, call, ...) VB_CALL(id, call, ID(id), ##__VA_ARGS__)

/* Gives an id that has a local address its device. Returns 0 or an errno. */
int vb_adopt(struct rdma_cm_id *id);

/* Ends a call whose outcome comes as an event, for which a synchronous id waits.
 * Takes an errno, and returns 0 or -1. */
int vb_finish(struct rdma_cm_id *id, int err);

/* Acknowledges the event that a synchronous id holds, if any. */
void vb_drop_event(struct rdma_cm_id *id);
