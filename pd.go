package verbena

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A PD is a protection domain. A QP, and so its peer, can reach only the memory
// of its own PD.
type PD struct {
	drv    driver.PD
	dev    *Device
	life   life
	member member[*PD]

	// closing is cancelled by Close, and ends the calls that wait for a peer.
	closing context.Context
	cancel  context.CancelFunc

	listeners family[*leaf]
	qps       family[*QP]
	srqs      family[*SRQ]
	leaves    family[*leaf] // destinations, and what packages mkey and memmap keep
	windows   family[*Window]
	regions   family[*Region]
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := &PD{dev: d}
	pd.closing, pd.cancel = context.WithCancel(context.Background())
	err := d.pds.adopt(&pd.member, pd, &pd.life, func() (err error) {
		pd.drv, err = d.drv.NewPD()
		return err
	})
	return made(pd, "new PD", err)
}

// made is the result of a constructor.
func made[T any](object *T, op string, err error) (*T, error) {
	if err != nil {
		return nil, wrap(op, err)
	}
	return object, nil
}

// Device returns the device that pd belongs to.
func (pd *PD) Device() *Device { return pd.dev }

// Close closes pd and everything made from it.
func (pd *PD) Close() error {
	pd.cancel()
	return errors.Join(
		pd.listeners.closeAll((*leaf).close),
		pd.qps.closeAll((*QP).Close),
		pd.srqs.closeAll((*SRQ).Close),
		pd.leaves.closeAll((*leaf).close),
		pd.windows.closeAll((*Window).Close),
		pd.regions.closeAll((*Region).closeNow),
		pd.life.end(func() error {
			defer pd.dev.pds.remove(&pd.member)
			return wrap("close PD", pd.drv.Close())
		}),
	)
}

// whileOpen runs a call that waits for a peer, and ends it if pd closes.
func (pd *PD) whileOpen(ctx context.Context, call func(context.Context) error) error {
	if pd.closing.Err() != nil {
		return ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(pd.closing, cancel)()
	err := call(ctx)
	if err != nil && pd.closing.Err() != nil {
		return ErrClosed
	}
	return err
}
