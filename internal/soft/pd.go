package soft

import (
	"io"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// A PD is a protection domain.
type PD struct {
	parent
	dev *Device
	num uint32
}

// NewPD implements driver.Device.
func (d *Device) NewPD() (driver.PD, error) {
	p := &PD{dev: d}
	err := d.create(pds, func() (io.Closer, error) {
		// A number is never shared: commands have 24 bits for it, so it wraps.
		for p.num == 0 || d.pdNumbers[p.num] {
			d.lastPD = (d.lastPD + 1) & 0xffffff
			p.num = d.lastPD
		}
		d.pdNumbers[p.num] = true
		return nil, nil
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

// Close implements driver.PD.
func (p *PD) Close() error {
	d := p.dev
	if !d.closed.Load() && p.open() && d.keys.InUse(p.num) {
		return driver.ErrBusy
	}
	first, err := d.retire(&p.parent)
	if first {
		d.destroy(pds, nil)
		d.mu.Lock()
		delete(d.pdNumbers, p.num)
		d.mu.Unlock()
	}
	return err
}

func (p *PD) open() bool {
	p.dev.mu.Lock()
	defer p.dev.mu.Unlock()
	return !p.gone && !p.dev.closed.Load()
}

// Number implements driver.Commander.
func (p *PD) Number() uint32 { return p.num }

// Command implements driver.Commander.
func (p *PD) Command(in, out []byte) error {
	if !p.open() {
		return driver.ErrClosed
	}
	p.dev.keys.Command(p.num, in, out)
	return nil
}

// Execute implements driver.Commander.
func (p *PD) Execute(w mlx5.WQE) error {
	if f := p.dev.keys.Execute(w, keys.User{PD: p.num, QPN: mlx5.NoQP}); f != nil {
		return driver.Invalid("%s", f.Reason)
	}
	return nil
}

// An AH is an address handle.
type AH struct {
	pd     *PD
	av     mlx5.AV
	closed atomic.Bool
}

// NewAH implements driver.PD.
func (p *PD) NewAH(a driver.Address) (driver.AH, error) {
	d := p.dev
	local, index, err := d.source(&a)
	if err != nil {
		return nil, err
	}
	if index > 0xff {
		return nil, &driver.LimitError{Name: "the GID index of an address handle", Limit: 0xff, Asked: index}
	}
	if err := d.prepareRoute(local, a.GID.Addr()); err != nil {
		return nil, err
	}
	h := &AH{pd: p, av: mlx5.AV{
		GID: a.GID, GIDIndex: uint8(index),
		TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel,
	}}
	if err := d.create(addressHandles, func() (io.Closer, error) { return nil, nil }, &p.parent); err != nil {
		return nil, err
	}
	return h, nil
}

// Close implements driver.AH.
func (h *AH) Close() error {
	if !h.closed.Swap(true) {
		h.pd.dev.destroy(addressHandles, nil, &h.pd.parent)
	}
	return nil
}
