// Package interop tests the software adapter against Linux's rxe. It boots one
// QEMU guest through scripts/rxe-vm, so it needs root on x86-64 Debian:
//
//	go test -tags interop -timeout 15m ./interop
//
// The test binary starts itself on both ends of the guest's link, and each test
// plays both parts: the host with the software adapter, and the guest with rxe0
// through package nic. They keep in step over a TCP connection.
package interop
