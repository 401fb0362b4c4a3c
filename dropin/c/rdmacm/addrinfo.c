/* Name resolution. Under RoCE an address is an IP address, so the C library does the work. */
#include <netdb.h>

#include "rdmacm.h"

/* Gives an address that is still missing a copy of from. */
static bool fill(struct sockaddr **to, socklen_t *to_size, const struct sockaddr *from, socklen_t size)
{
	if (*to || !size)
		return true;
	if (!(*to = malloc(size)))
		return false;
	memcpy(*to, from, size);
	*to_size = size;
	return true;
}

static int look_up(const char *node, const char *service, int family, struct rdma_addrinfo *res)
{
	bool passive = res->ai_flags & RAI_PASSIVE;
	struct addrinfo *found, hints = {
		.ai_flags = (passive ? AI_PASSIVE : 0) | (res->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
		.ai_family = family,
		.ai_socktype = res->ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM,
	};
	int result = getaddrinfo(node, service, &hints, &found);

	if (result)
		return result;
	res->ai_family = found->ai_family;
	if (!fill(passive ? &res->ai_src_addr : &res->ai_dst_addr, passive ? &res->ai_src_len : &res->ai_dst_len,
		  found->ai_addr, found->ai_addrlen))
		result = -1;
	freeaddrinfo(found);
	return result;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints, struct rdma_addrinfo **out)
{
	static const struct rdma_addrinfo no_hints;
	struct rdma_addrinfo *res = node || service || hints ? calloc(1, sizeof(*res)) : vb_null(EINVAL);
	bool datagrams;
	int result = 0;

	if (!res)
		return -1;
	hints = hints ?: &no_hints;
	datagrams = hints->ai_qp_type == IBV_QPT_UD || hints->ai_port_space == RDMA_PS_UDP ||
		    hints->ai_port_space == RDMA_PS_IPOIB;
	res->ai_flags = hints->ai_flags;
	res->ai_family = hints->ai_family;
	res->ai_qp_type = hints->ai_qp_type ?: datagrams ? IBV_QPT_UD : IBV_QPT_RC;
	res->ai_port_space = hints->ai_port_space ?: datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
	if (node || service)
		result = look_up(node, service, hints->ai_family, res);
	if (!result && (!fill(&res->ai_src_addr, &res->ai_src_len, hints->ai_src_addr, hints->ai_src_len) ||
			!fill(&res->ai_dst_addr, &res->ai_dst_len, hints->ai_dst_addr, hints->ai_dst_len)))
		result = -1;
	if (result)
		rdma_freeaddrinfo(res);
	else
		*out = res;
	return result;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *res)
{
	for (struct rdma_addrinfo *next; res; res = next) {
		next = res->ai_next;
		free(res->ai_src_addr);
		free(res->ai_dst_addr);
		free(res->ai_src_canonname);
		free(res->ai_dst_canonname);
		free(res->ai_route);
		free(res->ai_connect);
		free(res);
	}
}
