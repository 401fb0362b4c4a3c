// Package verbena is RDMA for Go, on any Linux machine.
//
// It has a software adapter built in, which needs no hardware, root or cgo. That
// adapter uses shared memory within a host and RoCEv2 between hosts. Importing
// package nic adds the machine's real adapters, behind the same API.
//
// # Connections
//
// [Open] a device, make a protection domain with [Device.NewPD], and give it
// memory with [PD.Alloc] or [PD.Register]. [PD.Dial] and [PD.Listen] then make a
// [Conn], whose calls block and may be made from any goroutine:
//
//	conn, err := pd.Dial(ctx, "storage:7471", nil)
//	...
//	err = conn.Write(ctx, region.Slice(0, n), remote)
//
// Local memory is always named by a [Span] of a [Region], and a peer's memory by
// a [Remote], a small value that the peer marshals and sends.
//
// # Verbs
//
// Below Conn are the verbs: [QP.Post], [QP.PostRecv] and [CQ.Poll] work in
// batches and allocate nothing, and [CQ.Wait] sleeps until there is a
// completion. A [QP] is connected by Dial and Accept (see [ConnConfig]), by
// [QP.Connect], or step by step with [QP.Modify].
//
// # Rules
//
// Zero values and nil configurations are good defaults. Enumerations have the
// values of the C verbs. Structs and enumerations may grow, so write struct
// literals with field names.
//
// Every method is safe for concurrent use unless it says otherwise. Close is
// safe twice and in any order: closing an object first closes all that depends
// on it, and ends the calls that are blocked on them with [ErrClosed]. Nothing
// is closed by the garbage collector.
//
// Errors say their cause, and match this package's Err values and a failed
// request's [Status] with [errors.Is]. Their text is not promised.
//
// # Sharing memory with a peer
//
// A peer's reads and writes take no lock, and the race detector does not see
// them. One that overlaps another access to the same bytes may leave or return
// any mix of old and new, so give such data a checksum. Only the atomics are
// indivisible. The bytes of a write are all in place once a send that was posted
// after it on the same QP has been received.
package verbena
