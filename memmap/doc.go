// Package memmap turns any slice of a program's buffers into its keys, with no
// lock, allocation or registration on the data path.
//
// The program announces its memory once, with [Register] or [Alloc]. Each
// transport opens a [Map] for its PD, which keeps every announced region
// registered, and calls [Map.Translate] for each request:
//
//	span, err := m.Translate(buf[i:j])
//	err = conn.Write(ctx, span, remote)
//
// Transports that take their PD from [GetPD] share their maps, and so their
// registrations. [Hooks] let the program supply PDs and keys itself. A [Domain]
// stands for memory that is not the program's to address, or that must pass
// through a transforming key.
//
// Everything here is safe for concurrent use, and works on any device.
package memmap
