// Package abi loads rdma-core without cgo, and holds the layouts of its
// structures. It is where package nic keeps its unsafe code.
//
// Pointers in C structures are uintptrs here. One that points into Go memory
// must point into the heap, at something that the caller keeps alive.
package abi

//go:generate go run ./gen
