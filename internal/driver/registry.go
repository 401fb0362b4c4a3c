package driver

import (
	"slices"
	"sync"
)

// A Provider is a source of adapters other than the software one.
type Provider interface {
	// List returns the adapters of this machine, unusable ones included. The
	// error says why the provider cannot look at all, such as a missing library.
	List() ([]Listing, error)
	// Open opens an adapter that List names.
	Open(name string) (Device, error)
}

// A Listing is an adapter that is not open.
type Listing struct {
	Name string
	// Active says that it has an active port.
	Active bool
	// Problem says why it is unusable, or is nil. Open("") passes over an
	// adapter with a problem, but opening it by name is still tried.
	Problem error
	// Provider is set by List. It is nil in the entry that stands for a provider
	// that could not look, whose Name is the provider's.
	Provider Provider
}

type namedProvider struct {
	name string
	Provider
}

var registry struct {
	sync.Mutex
	providers []*namedProvider
}

// Register adds a provider, as package nic does when it is imported. Tests call remove.
func Register(name string, p Provider) (remove func()) {
	entry := &namedProvider{name, p}
	registry.Lock()
	defer registry.Unlock()
	registry.providers = append(registry.providers, entry)
	return func() {
		registry.Lock()
		defer registry.Unlock()
		registry.providers = slices.DeleteFunc(registry.providers, func(e *namedProvider) bool { return e == entry })
	}
}

// HasProviders reports whether the program can have any adapter but the software one.
func HasProviders() bool {
	registry.Lock()
	defer registry.Unlock()
	return len(registry.providers) > 0
}

// List returns the adapters of every provider, in the order of registration.
func List() []Listing {
	registry.Lock()
	providers := slices.Clone(registry.providers)
	registry.Unlock()
	var all []Listing
	for _, p := range providers {
		listed, err := p.List()
		for _, l := range listed {
			l.Provider = p.Provider
			all = append(all, l)
		}
		if err != nil {
			all = append(all, Listing{Name: p.name, Problem: err})
		}
	}
	return all
}
