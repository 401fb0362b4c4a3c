/* Keeps a program's signal handlers and the Go core out of each other's way.
 *
 * A handler that interrupts Go must run on the alternate stack, since its frame
 * would overrun a goroutine's; so every handler gets SA_ONSTACK. And a fault in
 * the core, on a buffer that was unmapped while registered, must reach Go
 * whatever handler the program installs; so faults are sorted by where they happen. */
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <ucontext.h>

#include "preload.h"

static struct fault {
	int signal;
	struct sigaction program, core;
} faults[] = { { .signal = SIGSEGV }, { .signal = SIGBUS } };

#define EACH_FAULT(f) for (struct fault *f = faults; f < faults + sizeof(faults) / sizeof(*faults); f++)

/* While it is not empty, on_fault is installed and the program's wishes are only noted. */
static struct vb_text core;

static int install(int signal, const struct sigaction *action, struct sigaction *old)
{
	return VB_NEXT(sigaction)(signal, action, old);
}

static bool is_function(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static struct fault *sorted_fault(int signal)
{
	EACH_FAULT(f)
		if (f->signal == signal && core.size)
			return f;
	return NULL;
}

static uintptr_t program_counter(const ucontext_t *context)
{
#if defined(__x86_64__)
	return context->uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
	return context->uc_mcontext.pc;
#else
#error "the libraries are for x86-64 and arm64"
#endif
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	struct fault *f = &faults[signal == SIGBUS];
	struct sigaction action = f->program;
	bool sent = info->si_code <= 0;

	if (!sent && program_counter(context) - core.start < core.size) {
		f->core.sa_sigaction(signal, info, context);
		return;
	}
	if (!is_function(&action)) {
		if (sent && action.sa_handler == SIG_IGN)
			return;
		install(signal, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
		if (sent) /* A real fault happens again by itself. */
			raise(signal);
		return;
	}
	if (action.sa_flags & SA_RESETHAND)
		f->program.sa_handler = SIG_DFL;
	if (!(action.sa_flags & SA_NODEFER))
		sigaddset(&action.sa_mask, signal);
	sigorset(&action.sa_mask, &action.sa_mask, &((ucontext_t *)context)->uc_sigmask);
	sigprocmask(SIG_SETMASK, &action.sa_mask, NULL);
	if (action.sa_flags & SA_SIGINFO)
		action.sa_sigaction(signal, info, context);
	else
		action.sa_handler(signal);
}

int sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
	struct fault *f = sorted_fault(signal);
	struct sigaction wanted;

	if (action) {
		wanted = *action;
		if (is_function(action))
			wanted.sa_flags |= SA_ONSTACK;
	}
	if (!f)
		return install(signal, action ? &wanted : NULL, old);
	if (old)
		*old = f->program;
	if (action)
		f->program = wanted;
	return 0;
}

/* The C library's own versions of these do not call sigaction by its public name. */

static sighandler_t set_handler(int signal, sighandler_t handler, int flags)
{
	struct sigaction old, action = { .sa_handler = handler, .sa_flags = flags };

	if (handler == SIG_ERR) {
		errno = EINVAL;
		return SIG_ERR;
	}
	return sigaction(signal, &action, &old) ? SIG_ERR : old.sa_handler;
}

sighandler_t signal(int signal, sighandler_t handler)
{
	return set_handler(signal, handler, SA_RESTART);
}

sighandler_t bsd_signal(int signal, sighandler_t handler)
{
	return set_handler(signal, handler, SA_RESTART);
}

sighandler_t sysv_signal(int signal, sighandler_t handler)
{
	return set_handler(signal, handler, SA_RESETHAND | SA_NODEFER);
}

sighandler_t __sysv_signal(int signal, sighandler_t handler)
{
	return sysv_signal(signal, handler);
}

void verbena_before_core(void)
{
	struct sigaction action;

	/* After a fork, this takes down the handler of the parent's core. */
	EACH_FAULT(f)
		install(f->signal, core.size ? &f->program : NULL, core.size ? NULL : &f->program);
	core.size = 0;

	/* Some handlers came by other ways than the functions above. */
	for (int signal = 1; signal < NSIG; signal++)
		if (!install(signal, NULL, &action) && is_function(&action) && !(action.sa_flags & SA_ONSTACK))
			sigaction(signal, &action, NULL);
}

void verbena_after_core(struct vb_text text)
{
	struct sigaction sort = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART };

	if (!text.size)
		return;
	core = text;
	sigfillset(&sort.sa_mask);
	EACH_FAULT(f)
		install(f->signal, &sort, &f->core);
}

/* dlsym is not safe inside a signal handler. */
__attribute__((constructor)) static void init(void)
{
	install(SIGSEGV, NULL, NULL);
}
