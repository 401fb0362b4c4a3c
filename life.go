package verbena

import (
	"errors"
	"sync"
	"sync/atomic"
)

// Objects close in any order like this. A child joins its parents' families
// before the driver makes it, and leaves them after the driver has closed it. A
// parent seals its families and closes their members before it ends its own
// life. Only a region takes another life's lock, its windows', under its own.

// A life orders the making and the closing of one object.
type life struct {
	mu     sync.Mutex
	closed atomic.Bool
}

// begin runs create, which a Close from a parent waits for. If it fails, the life is over.
func (l *life) begin(create func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := create()
	l.closed.Store(err != nil)
	return err
}

// end runs destroy the first time, and otherwise waits for it and returns nil.
func (l *life) end(destroy func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed.Swap(true) {
		return nil
	}
	return destroy()
}

// A family is a parent's children of one kind. Its list lives in the children,
// so that it costs a QP no allocation.
type family[T any] struct {
	mu     sync.Mutex
	newest *member[T]
	sealed bool
}

type member[T any] struct {
	older, newer *member[T]
	child        T
}

// add returns false once the parent has begun to close.
func (f *family[T]) add(m *member[T], child T) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sealed {
		return false
	}
	*m = member[T]{older: f.newest, child: child}
	if m.older != nil {
		m.older.newer = m
	}
	f.newest = m
	return true
}

// remove does nothing if m has not been added, or has been removed.
func (f *family[T]) remove(m *member[T]) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case m.newer != nil:
		m.newer.older = m.older
	case f.newest == m:
		f.newest = m.older
	default:
		return
	}
	if m.older != nil {
		m.older.newer = m.newer
	}
	m.older, m.newer = nil, nil
}

// adopt makes a child that has one parent.
func (f *family[T]) adopt(m *member[T], child T, l *life, create func() error) error {
	return l.begin(func() error {
		if !f.add(m, child) {
			return ErrClosed
		}
		err := create()
		if err != nil {
			f.remove(m)
		}
		return err
	})
}

func (f *family[T]) children() []T {
	f.mu.Lock()
	defer f.mu.Unlock()
	var all []T
	for m := f.newest; m != nil; m = m.older {
		all = append(all, m.child)
	}
	return all
}

// closeAll seals the family and closes its members, newest first.
func (f *family[T]) closeAll(closeChild func(T) error) error {
	var errs []error
	for {
		f.mu.Lock()
		f.sealed = true
		m := f.newest
		f.mu.Unlock()
		if m == nil {
			return errors.Join(errs...)
		}
		if err := closeChild(m.child); err != nil {
			errs = append(errs, err)
		}
		f.remove(m)
	}
}

// A leaf is a child with one parent and no children, kept among others of other types.
type leaf struct {
	life    life
	parent  *family[*leaf]
	member  member[*leaf]
	destroy func() error
}

// open runs create, which returns how to undo it.
func (l *leaf) open(parent *family[*leaf], create func() (destroy func() error, err error)) error {
	l.parent = parent
	return parent.adopt(&l.member, l, &l.life, func() (err error) {
		l.destroy, err = create()
		return err
	})
}

func (l *leaf) close() error {
	if l.parent == nil {
		return nil
	}
	return l.life.end(func() error {
		defer l.parent.remove(&l.member)
		return l.destroy()
	})
}
