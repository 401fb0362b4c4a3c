package memmap

import "github.com/verbena-rdma/verbena"

// Hooks let a program supply its own PDs and keys. Any may be nil. Give the same
// pointer to all who share a PD or a map, and do not change it afterwards.
//
// They run one at a time for each of the two jobs, and must not call this package.
type Hooks struct {
	// GetPD returns the PD that [GetPD] is to share for a device.
	GetPD func(dev *verbena.Device) (*verbena.PD, error)
	// PutPD gets it back when its last user has put it.
	PutPD func(pd *verbena.PD)

	// GetKey registers a region in place of a map. The low 32 bits of the value
	// are both its local and its remote key, under which its addresses are the
	// virtual ones. Regions that touch and have equal values translate as one.
	GetKey func(pd *verbena.PD, region []byte, access verbena.Access) (uint64, error)
	// PutKey gets each value back once, when its region or its map goes.
	PutKey func(value uint64)
}

// forKeys returns h if it makes a difference to a map, and otherwise nil.
func (h *Hooks) forKeys() *Hooks {
	if h == nil || h.GetKey == nil {
		return nil
	}
	return h
}

// forPDs is forKeys for a shared PD.
func (h *Hooks) forPDs() *Hooks {
	if h == nil || h.GetPD == nil {
		return nil
	}
	return h
}
