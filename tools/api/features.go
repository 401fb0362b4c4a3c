package main

import (
	"fmt"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

// features lists all that a program can depend on, sorted. Each line starts with a
// qualified name. A compatible change only adds lines; any other loses one.
func features(packages []*types.Package) []string {
	l := lister{public: map[string]string{}}
	var objects []types.Object
	for _, p := range packages {
		for _, name := range p.Scope().Names() {
			o := p.Scope().Lookup(name)
			if !o.Exported() {
				continue
			}
			objects = append(objects, o)
			if _, isType := o.(*types.TypeName); isType {
				if n, ok := types.Unalias(o.Type()).(*types.Named); ok && n.Obj().Pkg() != nil && isInternal(n.Obj().Pkg().Path()) {
					l.public[qualified(n.Obj())] = qualified(o)
				}
			}
		}
	}
	for _, o := range objects {
		switch name := qualified(o); o := o.(type) {
		case *types.Const:
			l.add(name, "const %s = %s", l.text(o.Type()), o.Val().ExactString())
		case *types.Var:
			l.add(name, "var %s", l.text(o.Type()))
		case *types.Func:
			l.add(name, "%s", l.text(o.Type()))
		case *types.TypeName:
			l.addType(name, types.Unalias(o.Type()))
		}
	}
	slices.Sort(l.lines)
	return l.lines
}

type lister struct {
	lines []string
	// public has the exported alias of an internal type, so that the type is free to move.
	public map[string]string
}

func qualified(o types.Object) string { return o.Pkg().Name() + "." + o.Name() }

func (l *lister) add(name, format string, args ...any) {
	l.lines = append(l.lines, name+" "+fmt.Sprintf(format, args...))
}

func (l *lister) addType(name string, t types.Type) {
	if other := l.text(t); other != name {
		l.add(name, "type = %s", other)
	}
	switch u := t.Underlying().(type) {
	case *types.Struct:
		l.add(name, "type struct")
		if types.Comparable(t) {
			l.add(name, "comparable")
		}
		l.addFields(name, t, u, map[*types.Struct]bool{})
	case *types.Interface:
		// A new method breaks those who implement it, if anyone outside can.
		var methods []string
		for m := range u.Methods() {
			if methods = append(methods, m.Name()); !m.Exported() {
				methods = []string{"sealed"}
				break
			}
		}
		l.add(name, "type interface {%s}", strings.Join(methods, ", "))
	default:
		l.add(name, "type %s", l.text(u))
	}
	byValue := types.NewMethodSet(t)
	for _, receiver := range []types.Type{t, types.NewPointer(t)} {
		for m := range types.NewMethodSet(receiver).Methods() {
			if o := m.Obj(); o.Exported() && receiver == t {
				l.add(name+"."+o.Name(), "method %s", l.text(o.Type()))
			} else if o.Exported() && byValue.Lookup(o.Pkg(), o.Name()) == nil {
				l.add(name+"."+o.Name(), "pointer method %s", l.text(o.Type()))
			}
		}
	}
}

// addFields lists the fields of s that can be selected from t, through embedding too.
func (l *lister) addFields(name string, t types.Type, s *types.Struct, seen map[*types.Struct]bool) {
	seen[s] = true
	for f := range s.Fields() {
		if found, index, _ := types.LookupFieldOrMethod(t, true, nil, f.Name()); found == f && f.Exported() {
			kind := "field"
			if len(index) > 1 {
				kind = "promoted field" // which a literal cannot name
			}
			l.add(name+"."+f.Name(), "%s %s", kind, l.text(f.Type()))
		}
		inner := f.Type().Underlying()
		if p, ok := inner.(*types.Pointer); ok {
			inner = p.Elem().Underlying()
		}
		if inner, ok := inner.(*types.Struct); ok && f.Embedded() && !seen[inner] {
			l.addFields(name, t, inner, seen)
		}
	}
}

var qualifiedName = regexp.MustCompile(`\w+\.\w+`)

// text writes a type without the names of parameters, on which no program depends.
func (l *lister) text(t types.Type) string {
	if s, ok := t.(*types.Signature); ok && s.TypeParams() == nil {
		t = unnamed(s)
	}
	return qualifiedName.ReplaceAllStringFunc(types.TypeString(t, (*types.Package).Name), func(name string) string {
		if public, ok := l.public[name]; ok {
			return public
		}
		return name
	})
}

func unnamed(s *types.Signature) *types.Signature {
	strip := func(tuple *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range tuple.Variables() {
			t := v.Type()
			if inner, ok := t.(*types.Signature); ok {
				t = unnamed(inner)
			}
			vars = append(vars, types.NewParam(0, nil, "", t))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(s.Params()), strip(s.Results()), s.Variadic())
}
