// Package conformance holds the one suite that every device must pass. It is
// written against the public API, and runs on the software adapter over each
// link and on every kernel device of the machine:
//
//	go test ./conformance
//
// Each test has a subtest per target: self, shm, udp4, udp6, lossy, and the names
// of the kernel's devices. This runs one card, and shows what was skipped and why:
//
//	go test -v -run /mlx5_0 ./conformance
//
// Both ends of every connection are on the device under test.
package conformance
