// Package nic adds the kernel's RDMA adapters to package verbena. Import it for
// that effect alone:
//
//	import _ "github.com/verbena-rdma/verbena/nic"
//
// Open then prefers an adapter with an active port to the software one. The
// package loads the system's libibverbs.so.1 and librdmacm.so.1, of rdma-core 32
// or later, when it finds an adapter. Building needs neither cgo nor headers, but
// the program is linked dynamically against the C library.
//
// It works on linux/amd64 and linux/arm64, and adds nothing elsewhere. It has run
// on Linux's rxe, and never on hardware.
package nic
