package soft

import "github.com/verbena-rdma/verbena/internal/mlx5"

// A signature error waits in a send CQ until that is polled. It is handed over
// sooner if a key's owner asks, or if the CQ needs the room: it is never lost,
// and never the cause of an overrun.

// OnSignatureError implements driver.Commander.
func (p *PD) OnSignatureError(key uint32, f func(mlx5.SigError)) {
	if f == nil {
		p.dev.sigSinks.Delete(key >> 8)
		return
	}
	p.dev.sigSinks.Store(key>>8, f)
}

// CollectSignatureErrors implements driver.Commander.
func (p *PD) CollectSignatureErrors() {
	p.dev.sigQueues.Range(func(key, _ any) bool {
		c := key.(*CQ)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.compact()
		return true
	})
}

func (d *Device) reportSigError(e mlx5.SigError) {
	if f, ok := d.sigSinks.Load(e.Key >> 8); ok {
		f.(func(mlx5.SigError))(e)
	}
}

func (c *CQ) pushSigError(err *mlx5.SigError) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil || c.full() {
		c.dev.reportSigError(*err)
		return
	}
	c.dev.sigQueues.Store(c, nil)
	c.ring.At(c.tail).PutSigError(err)
	c.ring.Publish(c.tail)
	c.tail++
	c.announce(false)
}

// compact hands over the signature errors in the ring, drops the completions of
// QPs that have been destroyed or reset, and reports whether that made room.
func (c *CQ) compact() bool {
	var w mlx5.Completion
	kept, tail := c.head, c.tail
	for n := c.head; n != tail; n++ {
		if e := c.ring.At(n); e.Opcode() == mlx5.CQESigError {
			c.dev.reportSigError(e.SigError())
		} else if e.Parse(&w); c.dev.ownerOf(&w) != nil {
			*c.ring.At(kept) = *e
			c.ring.Publish(kept)
			kept++
		}
	}
	c.tail = kept
	c.dev.sigQueues.Delete(c)
	return kept != tail
}
