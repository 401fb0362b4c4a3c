/* What libibverbs tells the preload while it loads the Go core. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The core's machine code. It is empty if the load failed. */
struct vb_text {
	uintptr_t start;
	size_t size;
};

void verbena_before_core(void);
void verbena_after_core(struct vb_text text);

/* The definition that a wrapper hides, looked up once. */
#define VB_NEXT(function) \
	({ \
		static __typeof__(function) *next; \
		if (!next) \
			next = (__typeof__(function) *)dlsym(RTLD_NEXT, #function); \
		next; \
	})
