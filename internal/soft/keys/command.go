package keys

import "github.com/verbena-rdma/verbena/internal/mlx5"

// maxEntries is the largest capacity that an indirect key may be made with.
const maxEntries = 1 << 16

// Command runs a DevX command for the PD that sent it, and writes the reply,
// with its status, to out. A command cannot reach another PD's objects.
func (t *Table) Command(pd uint32, in, out []byte) {
	if len(out) > 0 {
		clear(out)
		mlx5.Output(out).PutStatus(t.command(pd, in, out))
	}
}

func (t *Table) command(pd uint32, in mlx5.Input, out mlx5.Output) mlx5.Status {
	if len(in) < mlx5.HeaderSize {
		return mlx5.StatusBadInputLen
	}
	switch needIn, needOut := in.Command().Sizes(); {
	case needIn == 0:
		return mlx5.StatusBadOpcode
	case len(in) < needIn:
		return mlx5.StatusBadInputLen
	case len(out) < needOut:
		return mlx5.StatusBadOutputLen
	}
	switch in.Command() {
	case mlx5.CmdQueryCaps:
		return t.queryCaps(in, out)
	case mlx5.CmdCreateKey:
		return t.createKey(pd, in, out)
	case mlx5.CmdDestroyKey:
		return found(t.removeKey(in.Index(), func(k *key) bool { return !isWindow(k) && k.pd == pd }))
	case mlx5.CmdCreatePSV:
		return t.createPSVs(pd, in, out)
	case mlx5.CmdDestroyPSV:
		return t.destroyPSV(pd, in.Index())
	}
	if in.Modifier() != mlx5.ObjectDEK {
		return mlx5.StatusBadParameter
	}
	if in.Command() == mlx5.CmdCreateObject {
		return t.createDEK(pd, in, out)
	}
	d := t.deks.get(in.ObjectID())
	if d == nil || d.attrs.PD != pd {
		return mlx5.StatusBadResource
	}
	if in.Command() == mlx5.CmdDestroyObject {
		return t.destroyDEK(in.ObjectID(), d)
	}
	out.PutDEK(&d.attrs)
	return mlx5.StatusOK
}

func found(ok bool) mlx5.Status {
	if ok {
		return mlx5.StatusOK
	}
	return mlx5.StatusBadResource
}

func (t *Table) queryCaps(in mlx5.Input, out mlx5.Output) mlx5.Status {
	page, ok := in.CapsPage()
	if !ok {
		return mlx5.StatusBadParameter
	}
	out.PutCaps(page, &mlx5.Caps{
		RelaxedWrite: true, RelaxedRead: true, RelaxedWriteOnPCI: true, RelaxedWriteByUMR: true, RelaxedReadByUMR: true,
		Signature: true, CRC32C: true, CRC64: true, Block4048: true, KeyNesting: MaxNesting,
		Crypto: true, XTSSingleBlock: true, XTSBigEndian: t.cfg.BigEndianTweak, XTSLittleEndian: !t.cfg.BigEndianTweak,
		WrappedDEKs: t.cfg.WrappedDEKs,
	})
	return mlx5.StatusOK
}

func (t *Table) createKey(pd uint32, in mlx5.Input, out mlx5.Output) mlx5.Status {
	ctx, entries, ok := in.CreateKey()
	switch {
	case !ok:
		return mlx5.StatusBadInputLen
	case ctx.PD != pd:
		return mlx5.StatusBadResource
	case ctx.Mode != mlx5.ModeKLM || ctx.MaxEntries > maxEntries || uint32(len(entries)) > ctx.MaxEntries:
		return mlx5.StatusBadParameter
	}
	k := &key{pd: pd, ctx: ctx}
	k.layout.setList(entries)
	if ctx.MaxBSFOctowords != 0 || ctx.Crypto {
		k.x = new(transform)
		k.x.compile(&ctx)
	}
	id, err := t.addKey(k)
	if err != nil {
		return mlx5.StatusLimit
	}
	out.PutKey(id)
	return mlx5.StatusOK
}

// add enters v in d under a random number, and returns that. The caller holds t.mu.
func add[T any](t *Table, d *directory[T], pd uint32, v *T) uint32 {
	id := t.draw(func(key uint32) bool { return d.get(key>>8) == nil }) >> 8
	d.set(id, v)
	t.count(pd, 1)
	return id
}

// drop takes v out of d, and reports whether it was there.
func drop[T any](t *Table, d *directory[T], pd, id uint32, v *T) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if v == nil || d.get(id) != v {
		return false
	}
	d.set(id, nil)
	t.count(pd, -1)
	return true
}

func (t *Table) createPSVs(pd uint32, in mlx5.Input, out mlx5.Output) mlx5.Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	owner, n := in.CreatePSV()
	switch {
	case owner != pd:
		return mlx5.StatusBadResource
	case n < 1 || n > mlx5.MaxPSVs:
		return mlx5.StatusBadParameter
	case t.closed || t.psvs.live+n > MaxKeys:
		return mlx5.StatusLimit
	}
	for i := range n {
		out.PutPSV(i, add(t, &t.psvs, pd, &psv{pd: pd}))
	}
	return mlx5.StatusOK
}

func (t *Table) destroyPSV(pd, index uint32) mlx5.Status {
	return found(drop(t, &t.psvs, pd, index, t.psv(index, pd)))
}

func (t *Table) createDEK(pd uint32, in mlx5.Input, out mlx5.Output) mlx5.Status {
	attrs, material, ok := in.CreateDEK()
	if !ok {
		return mlx5.StatusBadParameter
	}
	if attrs.PD != pd {
		return mlx5.StatusBadResource
	}
	d := t.newDEK(attrs, material)
	if d == nil {
		return mlx5.StatusBadParameter
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed || t.deks.live == MaxDEKs {
		d.destroy()
		return mlx5.StatusLimit
	}
	out.PutObjectID(add(t, &t.deks, pd, d))
	return mlx5.StatusOK
}

func (t *Table) destroyDEK(id uint32, d *dek) mlx5.Status {
	ok := drop(t, &t.deks, d.attrs.PD, id, d)
	if ok {
		d.destroy()
	}
	return found(ok)
}
